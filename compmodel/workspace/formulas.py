"""Formulas: the graph that arithmetic on placeholders builds. Nothing here computes or communicates."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from compmodel import tree
from compmodel.collectives.signature import OPS
from compmodel.reporting import call_site
from compmodel.workspace.cells import Reference, as_tensor


def _operator(function: Callable[..., Any]) -> Callable[..., "Formula"]:
    return lambda *operands: apply(function, *operands)


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Formula"], Callable[..., "Formula"]]:
    return _operator(function), lambda right, left: apply(function, left, right)


class Formula:
    """A value that `create_function` will compute. Operators, `torch` functions and tensor methods make more."""

    __array_ufunc__ = None  # Makes numpy leave `array * formula` to the formula.
    __hash__ = object.__hash__

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__, __gt__ = _operator(operator.lt), _operator(operator.gt)
    __le__, __ge__ = _operator(operator.le), _operator(operator.ge)
    __neg__, __pos__ = _operator(operator.neg), _operator(operator.pos)
    __abs__, __invert__ = _operator(operator.abs), _operator(operator.invert)

    def __getitem__(self, index: Any) -> "Formula":
        return apply(operator.getitem, self, tree.map_leaves(_with_symbolic_bounds, index))

    def __eq__(self, other: object) -> "Formula":  # type: ignore[override]
        return apply(operator.eq, self, other)

    def __ne__(self, other: object) -> "Formula":  # type: ignore[override]
        return apply(operator.ne, self, other)

    def __bool__(self) -> bool:
        raise TypeError("a formula has no value until its function is called. To choose by it, use torch.where.")

    def __iter__(self) -> NoReturn:
        # Python would otherwise index it from 0 for ever.
        raise TypeError("a formula has no length to iterate over. Index it, or put it in a list.")

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(torch.Tensor, name, None)
        if name in ("T", "mT", "real", "imag", "values", "indices"):
            return apply(operator.attrgetter(name), self)
        if not callable(member):
            raise AttributeError(f"a formula has no attribute {name!r}")
        return lambda *args, **kwargs: _apply_torch(member, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Formula":
        return _apply_torch(function, args, kwargs or {})


class Operation(Formula):
    """A function of other formulas and handles, which each rank computes by itself."""

    def __init__(self, function: Callable[..., Any], operands: list[Any]) -> None:
        self.function, self.operands, self.site = function, operands, call_site()

    def __repr__(self) -> str:
        return f"<formula from {self.site}>"

    def __bool__(self) -> bool:
        # `placeholder in inputs` and its like compare handles, and mean their identity.
        if self.function in (operator.eq, operator.ne) and all(map(is_node, self.operands)):
            return (self.operands[0] is self.operands[1]) == (self.function is operator.eq)
        return super().__bool__()


class Reduction(Formula):
    """One operand, combined over the ranks."""

    def __init__(self, operand: Any, op: str) -> None:
        self.operands, self.op, self.site = [operand], op, call_site()

    def __repr__(self) -> str:
        return f"<all_reduce(op={self.op}) from {self.site}>"


def all_reduce(x: Any, op: str = "sum") -> Formula:
    """The formula for `x`, combined over the ranks by `sum`, `mean`, `min`, `max`, `product`, `any` or `all`.

    `x` is a formula or a handle. Reductions that do not depend on each other share a round.
    """
    if not is_node(x):
        raise TypeError(f"all_reduce({x!r}) is not symbolic. Pass a formula or a handle, or call cm.all_reduce.")
    if not isinstance(op, str) or (name := op.strip().lower()) not in OPS:
        raise ValueError(f"op={op!r} cannot be used in a formula. Pass one of {', '.join(map(repr, OPS))}.")
    return Reduction(x, name)


def is_node(value: object) -> bool:
    """Whether `value` is read or computed at each call, rather than being a constant."""
    return isinstance(value, Formula | Reference)


def apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Formula:
    """The formula for `function(*args, **kwargs)`, in whose arguments formulas may lie at any depth."""
    leaves: list[Any] = []
    arguments = args, kwargs
    tree.flatten(arguments, leaves)
    operands = [as_tensor(leaf, None, "a formula") if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    if not kwargs and not any(tree.branch_of(type(arg)) for arg in args):
        return Operation(function, operands)

    def call(*values: Any) -> Any:
        positional, keywords = tree.rebuild(arguments, iter(values))
        return function(*positional, **keywords)

    return Operation(call, operands)


def _with_symbolic_bounds(index: Any) -> Any:
    bounds = (index.start, index.stop, index.step) if isinstance(index, slice) else ()
    return apply(slice, *bounds) if any(map(is_node, bounds)) else index


def _apply_torch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Formula:
    name = getattr(function, "__name__", "")
    is_writer = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
    if is_writer or kwargs.get("inplace") or kwargs.get("out") is not None:
        raise TypeError(f"a formula cannot write in place, as {name} would here. Use the form that returns a result.")
    return apply(function, *args, **kwargs)
