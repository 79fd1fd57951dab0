"""Finds the tensors in any value, for the rare cases that must know of them before the value is pickled."""

import pickle
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from compmodel.wire.encode.names import NAMED_TYPES
from compmodel.wire.encode.recipes import recipe_of
from compmodel.wire.guard import Refusal

_SKIPPED: Any = list, ()


class TensorScan(pickle.Pickler):
    """Follows pickle's own way through each value that it is given to `dump`, and visits a shared part once."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=lambda chunk: None), protocol=5)
        self.found: dict[int, Any] = {}
        """By id."""

    def reducer_override(self, value: Any) -> Any:
        """Names are left out, since what is written is never read."""
        if value is list:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            self.found[id(value)] = value
            return *_SKIPPED, None, iter(vars(value).values())
        recipe = "" if isinstance(value, NAMED_TYPES) else recipe_of(value)
        return _SKIPPED if isinstance(recipe, str) else recipe


def check_no_tangents(tensors: Iterable[Any]) -> None:
    """Raise `Refusal` for a tensor that stands for more than its memory holds."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            continue
        if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
            raise Refusal(
                "a tensor belongs to a transform of torch.func, such as grad, jvp or vmap, which no call can follow",
                "Make the call outside the transformed function, or differentiate with torch.autograd.grad.",
            )
        if unpack_dual(tensor).tangent is not None:
            raise Refusal(
                "a tensor has a tangent, and forward-mode derivatives do not flow through calls",
                "Pass the two parts of its unpack_dual(), and make_dual() of the results.",
            )
