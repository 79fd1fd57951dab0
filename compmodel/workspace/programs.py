"""Turns formulas into a list of steps, with as few rounds between them as they allow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from compmodel import tree
from compmodel.api import GroupLike
from compmodel.reporting import name_path, name_type
from compmodel.workspace.cells import Cell, Reference
from compmodel.workspace.formulas import Formula, Operation, Reduction, is_node
from compmodel.workspace.handles import Placeholder
from compmodel.workspace.rounds import reduce_together, tell_the_others


class _Stage(NamedTuple):
    """What a rank can compute by itself, and then the round that it needs to go on. The integers are slots."""

    steps: list[tuple[Operation, list[int], int]]
    reductions: list[tuple[Reduction, int, int]]


class Program:
    """Each node of the graph has a slot in a list, which a call fills stage by stage."""

    def __init__(
        self, inputs: list[Placeholder], outputs: Any, givens: dict[Placeholder, Placeholder], group: GroupLike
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
                        tell_the_others(error, self._group)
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
            raise wrong_count(self._inputs, arguments)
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


def _symbolic_leaves(outputs: Any) -> list[Any]:
    leaves: list[Any] = []
    paths = [path for path, kind in tree.nodes(tree.flatten(outputs, leaves)) if kind is None]
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, Formula):
            place = name_path(path).replace("value", "outputs", 1)
            raise ValueError(f"{place} is {name_type(type(leaf))}, which is not symbolic. Build it from placeholders.")
    return leaves


def wrong_count(inputs: list[Cell], arguments: tuple[Any, ...]) -> ValueError:
    """The error for a call with too many or too few arguments."""
    names = ", ".join(cell.id for cell in inputs)
    return ValueError(f"the function takes {len(inputs)} arguments ({names or 'no inputs'}), but got {len(arguments)}")
