"""Lists the checkpoints in a folder, the newest first, and verifies each one. It changes nothing."""

import json
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from compmodel.checkpoints import reading
from compmodel.checkpoints.errors import CheckpointError
from compmodel.checkpoints.manifest import REPLICATED
from compmodel.reporting import table

_SHOWN_VALUES = 4


def checkpoints(folder: Path, as_json: bool) -> int:
    """Returns the exit code, which is 0 if there are checkpoints and all are whole."""
    try:
        paths = reading.candidates(folder := folder.expanduser())
    except (CheckpointError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    rows = [row for path in tqdm(paths, "verifying", leave=False, disable=None, delay=1) if (row := _examine(path))]
    if as_json:
        print(json.dumps(rows, indent=1))
    elif rows:
        print(table([("checkpoint", "saved", "ranks", "size", "values", "verdict"), *map(_cells, rows)]))
    else:
        print(f"{folder} has no checkpoint", file=sys.stderr)
    return int(not rows or any(row["fault"] for row in rows))


def _examine(path: Path) -> dict[str, Any] | None:
    try:
        manifest = reading.verified(path)
        members = reading.field_of(reading.open_parts([reading.mapped(path / REPLICATED)])[0], "members")
    except (CheckpointError, OSError) as error:
        # A running job may have removed it meanwhile.
        return {"path": str(path), "fault": str(error)} if path.exists() or path.is_symlink() else None
    return {
        "path": str(path),
        "fault": None,
        "time": manifest.time,
        "ranks": manifest.ranks,
        "bytes": sum(file.bytes for file in manifest.files.values()),
        "members": list(members),
        "values": {name: node for name, node in members.items() if type(node) in (int, float)},
    }


def _cells(row: dict[str, Any]) -> list[str]:
    if row["fault"]:
        cells = [Path(row["path"]).name, "", "", "", "", row["fault"]]
    else:
        values = " ".join(f"{name}={value}" for name, value in list(row["values"].items())[:_SHOWN_VALUES])
        size = tqdm.format_sizeof(row["bytes"], "B")
        cells = [Path(row["path"]).name, row["time"], str(row["ranks"]), size, values, "whole"]
    # The text comes from the files, and must not drive the terminal.
    return [cell if cell.isprintable() else ascii(cell) for cell in cells]
