"""The pieces that error messages are made of: call sites, lists of ranks, paths into values."""

import itertools
import os
import sys
from collections.abc import Iterable, Mapping
from types import FrameType

# Frames of these modules stand between the user's line and ours.
_LIBRARY_PREFIXES = ("compmodel.", "contextlib", "ignite.distributed", "torch.")


def call_site(frame: FrameType | None = None) -> str:
    """The nearest line of the user's own code, as `train.py:88 in log_metrics`."""
    frame = frame or sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_LIBRARY_PREFIXES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 2-5`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def rank_table(rows: Mapping[int, tuple[str, ...]]) -> str:
    """Aligned lines, one for each distinct row, headed by the ranks that share it."""
    sharers: dict[tuple[str, ...], list[int]] = {}
    for rank, row in rows.items():
        sharers.setdefault(row, []).append(rank)
    lines = [(name_ranks(ranks), *row) for row, ranks in sharers.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class Attribute(str):
    """A step of a path that is an attribute's name rather than a key."""


def name_path(path: Iterable[object]) -> str:
    """`value['model'].layers[0]`."""
    return "value" + "".join(f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in path)


def name_type(kind: object) -> str:
    """A class or function by the name under which it is imported."""
    module, name = getattr(kind, "__module__", None), getattr(kind, "__qualname__", repr(kind))
    return name if module in (None, "builtins") else f"{module}.{name}"
