"""`create_function`: turns formulas into a list of steps, with as few rounds between them as they allow."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from compmodel import api
from compmodel.collectives.channel import Channel
from compmodel.collectives.group import Group
from compmodel.reporting import name_path, name_type
from compmodel.runtime.session import joined
from compmodel.tensors import tree
from compmodel.training.autograd import zero_gradient
from compmodel.training.gradients import average
from compmodel.workspace.cells import Cell, Reference
from compmodel.workspace.formulas import Formula, Operation, Reduction, is_node
from compmodel.workspace.handles import Placeholder
from compmodel.workspace.rounds import reduce_together


def create_function(
    inputs: Placeholder | Sequence[Placeholder] | None = None,
    outputs: Any = None,
    givens: Mapping[Placeholder, Placeholder] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    group: Group | None = None,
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
    if not isinstance(group, Group | None):
        raise ValueError(f"group={group!r} is not a compmodel group. Make one with cm.new_group(ranks).")
    if optimizer is None:
        return _Program(parameters, outputs, swaps, group)
    if parameters or swaps:
        raise ValueError("a function that steps an optimizer has no formulas, so it takes neither inputs nor givens")
    return _stepper(optimizer, group)


class _Stage(NamedTuple):
    """What a rank can compute by itself, and then the round that it needs to go on. The integers are slots."""

    steps: list[tuple[Operation, list[int], int]]
    reductions: list[tuple[Reduction, int, int]]


class _Program:
    """Each node of the graph has a slot in a list, which a call fills stage by stage."""

    def __init__(
        self, inputs: list[Placeholder], outputs: Any, givens: dict[Placeholder, Placeholder], group: Group | None
    ) -> None:
        self._group, self._outputs = group, tree.map_leaves(lambda leaf: leaf, outputs)
        self._inputs = [handle._cell for handle in inputs]
        self._constants: list[Any] = [None] * len(inputs)
        self._reads: list[tuple[Cell, int]] = []
        self._stages = [_Stage([], [])]

        leaves = _symbolic_leaves(outputs)
        cell_slots = {cell: slot for slot, cell in enumerate(self._inputs)}
        slots: dict[int, int] = {}
        rounds_before: dict[int, int] = {}
        for node in _in_order(leaves):
            if isinstance(node, Reference):
                cell = (givens.get(node, node) if isinstance(node, Placeholder) else node)._cell
                if cell not in cell_slots:
                    cell_slots[cell] = self._new_slot()
                    self._reads.append((cell, cell_slots[cell]))
                slots[id(node)] = cell_slots[cell]
                continue
            sources = [slots[id(operand)] if is_node(operand) else self._new_slot(operand) for operand in node.operands]
            slot = slots[id(node)] = self._new_slot()
            stage = rounds_before[slot] = max(rounds_before.get(source, 0) for source in sources)
            if isinstance(node, Operation):
                self._stages[stage].steps.append((node, sources, slot))
                continue
            self._stages[stage].reductions.append((node, sources[0], slot))
            rounds_before[slot] += 1
            if rounds_before[slot] == len(self._stages):
                self._stages.append(_Stage([], []))
        self._ops = [tuple(node.op for node, _, _ in stage.reductions) for stage in self._stages]
        # Any output but a reduction's own may be a view of an argument or of the state, and is copied.
        self._results = [(slots[id(leaf)], not isinstance(leaf, Reduction)) for leaf in leaves]

    def __call__(self, *arguments: Any) -> Any:
        with torch.no_grad():
            values: list[Any] = []
            for stage, ops in zip(self._stages, self._ops, strict=True):
                try:
                    values = values or self._load(arguments)
                    operands = _compute(stage, values)
                except Exception as error:
                    if ops:
                        _tell_the_others(error, self._group)
                    raise
                if ops:
                    totals = reduce_together(ops, operands, self._group)
                    for (_, _, slot), total in zip(stage.reductions, totals, strict=True):
                        values[slot] = total
            results = [_copy(values[slot]) if may_share else values[slot] for slot, may_share in self._results]
        return tree.rebuild(self._outputs, iter(results))

    def _new_slot(self, constant: Any = None) -> int:
        self._constants.append(constant)
        return len(self._constants) - 1

    def _load(self, arguments: tuple[Any, ...]) -> list[Any]:
        if len(arguments) != len(self._inputs):
            raise _wrong_count(self._inputs, arguments)
        values = self._constants.copy()
        values[: len(arguments)] = map(Cell.convert, self._inputs, arguments)
        for cell, slot in self._reads:
            values[slot] = cell.read()
        return values


def _compute(stage: _Stage, values: list[Any]) -> list[torch.Tensor]:
    """Run a stage's steps, and return the operands of its round."""
    for node, sources, slot in stage.steps:
        try:
            values[slot] = node.function(*[values[source] for source in sources])
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(f"the formula at {node.site} failed: {error}") from error
    return [_operand(node, values[source]) for node, source, _ in stage.reductions]


def _operand(reduction: Reduction, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, int | float):
        raise ValueError(f"the all_reduce at {reduction.site} got {name_type(type(value))}. Pick one tensor from it.")
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _copy(result: Any) -> Any:
    return result.clone() if isinstance(result, torch.Tensor) else result


def _in_order(outputs: list[Any]) -> Iterator[Any]:
    """Every node once, after its operands. It does not recurse, since a sum of many terms is a deep graph."""
    seen: set[int] = set()
    pending = [(node, False) for node in reversed(outputs)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            operands = () if isinstance(node, Reference) else reversed(node.operands)
            pending += [(node, True), *((operand, False) for operand in operands if is_node(operand))]


def _stepper(optimizer: torch.optim.Optimizer, group: Group | None) -> Callable[..., None]:
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise ValueError(f"optimizer is {name_type(type(optimizer))}. Pass a torch optimizer.")

    def step(*arguments: Any) -> None:
        if arguments:
            error = _wrong_count([], arguments)
            _tell_the_others(error, group)
            raise error
        parameters = [parameter for options in optimizer.param_groups for parameter in options["params"]]
        _average_gradients(parameters, group or joined().world)
        optimizer.step()

    return step


def _average_gradients(parameters: list[torch.Tensor], group: Group) -> None:
    """A gradient that a rank lacks counts as zero, and one that all lack stays `None`."""
    grads = [parameter.grad for parameter in parameters]
    # For each parameter: whether any rank has a gradient, and whether any has a dense one.
    flags = np.array([(grad is not None, grad is not None and not grad.is_sparse) for grad in grads], bool)
    usage = api.all_reduce(flags, "any", group=group, tag="used parameters")
    gradients = {}
    for parameter, grad, (is_used, is_dense) in zip(parameters, grads, usage, strict=True):
        if is_used:
            own = zero_gradient(parameter, not is_dense) if grad is None else grad
            gradients[parameter] = own.to_dense() if is_dense else own
    for parameter, mean in zip(gradients, average(list(gradients.values()), group, None), strict=True):
        parameter.grad = mean


def _tell_the_others(error: Exception, group: Group | None) -> None:
    """Join the round that the other ranks are in. They would otherwise wait, or pair it with this rank's next call."""

    def refuse(channel: Channel, value: None, device: None) -> NoReturn:
        channel.refuse(ValueError(str(error)))

    with contextlib.suppress(ValueError):
        (group or joined().world).run(refuse, ("function", None))


def _wrong_count(inputs: list[Cell], arguments: tuple[Any, ...]) -> ValueError:
    names = ", ".join(cell.id for cell in inputs)
    return ValueError(f"the function takes {len(inputs)} arguments ({names or 'no inputs'}), but got {len(arguments)}")


def _check_placeholders(argument: str, handles: list[Any]) -> None:
    for handle in handles:
        if not isinstance(handle, Placeholder):
            raise ValueError(f"{argument} may hold only placeholders, but has {handle!r}. Use Placeholder.from_value.")


def _symbolic_leaves(outputs: Any) -> list[Any]:
    leaves: list[Any] = []
    paths = [path for path, kind in tree.nodes(tree.flatten(outputs, leaves)) if kind is None]
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, Formula):
            place = name_path(path).replace("value", "outputs", 1)
            raise ValueError(f"{place} is {name_type(type(leaf))}, which is not symbolic. Build it from placeholders.")
    return leaves
