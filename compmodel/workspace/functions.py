"""`create_function`: checks its arguments, and makes a function of formulas or of an optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from compmodel import api
from compmodel.api import GroupLike, group_of, ranks_of
from compmodel.reporting import name_type
from compmodel.training.gradients.reduction import average_gradients, usage_of
from compmodel.workspace.handles import Placeholder
from compmodel.workspace.programs import Program, wrong_count
from compmodel.workspace.rounds import tell_the_others


def create_function(
    inputs: Placeholder | Sequence[Placeholder] | None = None,
    outputs: Any = None,
    givens: Mapping[Placeholder, Placeholder] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    group: GroupLike = None,
) -> Callable[..., Any]:
    """A function from values for `inputs` to `outputs`: a formula, or mappings, lists and tuples of them.

    It returns tensors without gradients, in the structure of `outputs`, and changes no state. A handle that is not
    among `inputs` gives its value at the time of the call, and `givens` puts one placeholder in another's place.
    With `optimizer` instead of `outputs`, it averages the gradients and steps. If it reduces or steps, every member of
    `group` must call it.
    """
    if (outputs is None) == (optimizer is None):
        raise ValueError("a function either computes outputs or steps an optimizer. Pass exactly one of the two.")
    parameters = [] if inputs is None else list(inputs) if isinstance(inputs, Sequence) else [inputs]
    _check_placeholders("inputs", parameters)
    if len(set(map(id, parameters))) < len(parameters):
        raise ValueError("a placeholder appears twice in inputs, so it would have two values")
    if not isinstance(givens, Mapping | None):
        raise ValueError(f"givens is {name_type(type(givens))}. Pass a dict from placeholder to placeholder.")
    swaps = dict(givens or {})
    _check_placeholders("givens", [*swaps, *swaps.values()])
    ranks_of(group)  # It raises for what is no group.
    if optimizer is None:
        return Program(parameters, outputs, swaps, group)
    if parameters or swaps:
        raise ValueError("a function that steps an optimizer has no formulas, so it takes neither inputs nor givens")
    return _stepper(optimizer, group)


def _check_placeholders(argument: str, handles: list[Any]) -> None:
    for handle in handles:
        if not isinstance(handle, Placeholder):
            raise ValueError(f"{argument} may hold only placeholders, but has {handle!r}. Use Placeholder.from_value.")


def _stepper(optimizer: torch.optim.Optimizer, group: GroupLike) -> Callable[..., None]:
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise ValueError(f"optimizer is {name_type(type(optimizer))}. Pass a torch optimizer.")

    def step(*arguments: Any) -> None:
        if arguments:
            error = wrong_count([], arguments)
            tell_the_others(error, group)
            raise error
        parameters = [parameter for options in optimizer.param_groups for parameter in options["params"]]
        usage = api.all_reduce(
            np.fromiter(map(usage_of, parameters), np.int8), "max", group=group, tag="used parameters"
        )
        average_gradients(
            [pair for pair in zip(parameters, usage.tolist(), strict=True) if pair[1]], group_of(group), None
        )
        optimizer.step()

    return step
