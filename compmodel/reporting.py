"""The pieces that error messages are made of: call sites, lists of ranks, paths into values."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType

# These only pass a call on, so their frames stand between the user's line and ours.
_LIBRARIES = (
    *("compmodel.", "torch.", "contextlib.", "functools.", "concurrent.futures.", "typing_extensions.", "wrapt."),
    *("accelerate.", "horovod.", "ignite.distributed.", "ignite.metrics.", "torchmetrics.", "mmengine.dist."),
    *("lightning.fabric.", "lightning_fabric.", "lightning_utilities.", "transformers.trainer_pt_utils."),
    *("lightning.pytorch.strategies.", "pytorch_lightning.strategies."),
)


@functools.lru_cache(4096)
def _is_library(module: object) -> bool:
    return f"{module}.".startswith(_LIBRARIES)


def users_frame(frame: FrameType) -> FrameType:
    """The nearest frame of the user's own code."""
    while _is_library(frame.f_globals.get("__name__")) and frame.f_back:
        frame = frame.f_back
    return frame


def name_frame(frame: FrameType) -> str:
    """`train.py:88 in log_metrics`."""
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"


def call_site() -> str:
    """The nearest line of the user's own code."""
    return name_frame(users_frame(sys._getframe(1)))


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
    return table([(name_ranks(ranks), *row) for row, ranks in sharers.items()])


def table(lines: Sequence[Sequence[str]]) -> str:
    """Indented lines with aligned cells."""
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
