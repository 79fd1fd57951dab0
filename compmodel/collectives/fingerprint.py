"""The fingerprint of a value: a hash that is equal for two values exactly when they are the same.

Equal values can pickle differently, so a value is taken apart into a graph that leaves out what does not count: the
order of mappings and sets, which parts are shared, and how data lies in memory. `docs/values.md` has the rules.
"""

import contextlib
import enum
import functools
import hashlib
import reprlib
import struct
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from compmodel import limits
from compmodel.collectives.signature import digest
from compmodel.reporting import name_type
from compmodel.tree.containers import FrozenDict
from compmodel.tree.pairing import describe_node
from compmodel.wire import guard
from compmodel.wire.buffers.streams import Stream
from compmodel.wire.encode.names import NAMED_TYPES, owner_of
from compmodel.wire.encode.recipes import recipe_of

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray})
_USUAL_NAN = struct.pack(">d", float("nan"))
# x86's long double fills 10 bytes of its 16, and leaves the rest as it found them.
_EXTENDED_MANTISSA, _EXTENDED_BYTES = 63, 10

Parts = Iterable[tuple[str, Any]]
"""The parts of an object, each with the step that leads to it in a path, such as `['lr']` or `.seed`."""


class CachedStep(str):
    """The step to the result of a `cached_property`, which one rank may have read and another not."""


class Node:
    """One object in a value."""

    __slots__ = ("children", "hash", "label")

    def __init__(self, label: str) -> None:
        self.label = label
        """What the object is, apart from its children."""
        self.hash = label
        """Covers the label and all that lies below."""
        self.children: list[tuple[str, Node]] = []


def fingerprint(value: Any) -> Node:
    """The root of a value's graph. It takes no recursion, and visits a shared part once."""
    root = Node("")
    # Each entry also keeps its object alive, so that a temporary one's id is not used again.
    known: dict[int, tuple[Node, Any]] = {}
    unhashed: dict[Node, None] = {}
    stack: list[tuple[Node, Iterator[tuple[str, Any]]]] = [(root, iter([("", value)]))]
    while stack:
        node, parts = stack[-1]
        for step, part in parts:
            if type(part) in _ATOMS:
                node.children.append((step, Node(_label_atom(part))))
            elif id(part) in known:
                node.children.append((step, known[id(part)][0]))
            else:
                label, inner = _take_apart(part)
                node.children.append((step, child := Node(label)))
                known[id(part)], unhashed[child] = (child, part), None
                stack.append((child, iter(inner)))
                break
        else:
            stack.pop()
            if stack and not any(child in unhashed for _, child in node.children):
                node.hash = _hash(node)
                del unhashed[node]
    _hash_cycles(list(unhashed))
    return root.children[0][1]


def labels_by_path(value: Any) -> dict[str, str]:
    """A fingerprint as a table, for a test to show. Two tables are equal if the values are the same."""
    labels: dict[str, list[str]] = {}
    stack: list[tuple[str, Node, tuple[Node, ...]]] = [("value", fingerprint(value), ())]
    while stack:
        path, node, ancestors = stack.pop()
        labels.setdefault(path, []).append(node.hash if node in ancestors else node.label)
        if node not in ancestors:
            stack += [(path + step, child, (*ancestors, node)) for step, child in reversed(node.children)]
    return {path: "; ".join(sorted(found)) for path, found in labels.items()}


def _hash(node: Node) -> str:
    return digest(node.label, sorted([(step, child.hash) for step, child in node.children])).hex()


def _hash_cycles(nodes: list[Node]) -> None:
    """Hash the nodes that lead into a cycle over and over, until that tells no more of them apart."""
    distinct, before = 0, -1
    while distinct > before:
        hashes = list(map(_hash, nodes))
        for node, hashed in zip(nodes, hashes, strict=True):
            node.hash = hashed
        distinct, before = len(set(hashes)), distinct
    # Each hash has seen only as far as the rounds reached. Together they cover everything.
    whole = digest(sorted(set(hashes)))
    for node in nodes:
        node.hash = digest(node.hash, whole).hex()


def _take_apart(value: Any) -> tuple[str, Parts]:
    """An object's label and parts."""
    kind = type(value)
    if kind is dict or kind is FrozenDict:
        # The label has no length, so that the error names the key that a rank lacks.
        return kind.__name__, _entries(value if kind is dict else dict(value))
    if kind in (list, tuple, set, frozenset):
        return f"{kind.__name__} of {len(value)}", _entries(value)
    if kind is np.ndarray:
        return _array(value)
    if isinstance(value, np.generic) and kind.__module__ == "numpy":
        label, parts = _array(np.asarray(value))
        return f"{name_type(kind)}: {label}", parts
    if isinstance(value, (*NAMED_TYPES, types.ModuleType)):
        return _named(value)
    if kind is torch.Tensor or (isinstance(value, torch.Tensor) and value.is_nested):
        return _tensor(value)
    for base in kind.__mro__:
        if contents := _CONTENTS.get((str(base.__module__).partition(".")[0], base.__name__)):
            return name_type(kind), contents(value)
    recipe = recipe_of(value)
    if isinstance(recipe, str):
        return f"{getattr(value, '__module__', kind.__module__)}.{recipe}", ()
    if isinstance(value, enum.Enum):
        return f"{name_type(kind)}.{value.name}", [(".value", value.value)]
    return name_type(kind), _instance(value, *(*recipe, None, None, None)[:5])


def _entries(container: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(container, set | frozenset):
        yield from ((".<members>", member) for member in container)
    elif isinstance(container, dict):
        for key, child in dict.items(container):
            name = _name_key(key)
            yield (f"[{name}]", child) if name else (".<entries>", (key, child))
    else:
        yield from ((f"[{index}]", child) for index, child in enumerate(container))


def _name_key(key: Any) -> str | None:
    """A key as it is written in a path, if that tells it from every other key."""
    if type(key) is tuple and _ATOMS.issuperset(map(type, key)):
        return f"({', '.join(map(_label_atom, key))}{',' * (len(key) == 1)})"
    return _label_atom(key) if type(key) in _ATOMS else None


def _instance(value: Any, function: Any, arguments: Any, state: Any, items: Any, entries: Any) -> Parts:
    """The parts of whatever pickle would rebuild the instance from."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        yield from _entries(value)
        if isinstance(value, OrderedDict):  # Its order counts, as it does for `==`.
            yield ".keys()", list(value)
    else:
        yield from _entries(list(items or ()))
        yield from _entries(dict(entries or ()))
    if type(state) is tuple and len(state) == 2 and all(part is None or type(part) is dict for part in state):
        yield from _attributes(value, *state)
    elif type(state) is dict:
        yield from _attributes(value, state)
    elif state is not None:
        yield ".__getstate__()", state
    if not isinstance(value, set | frozenset):  # A set's arguments list its members in this process's order.
        yield from _entries_under(".__reduce__()", (function, arguments))


def _entries_under(step: str, values: Any) -> Parts:
    return [(step + index, child) for index, child in _entries(values)]


def _attributes(owner: Any, *tables: dict[Any, Any] | None) -> Iterator[tuple[str, Any]]:
    for table in filter(None, tables):
        for name, child in table.items():
            if not isinstance(name, str):
                yield ".<entries>", (name, child)
            elif isinstance(getattr(type(owner), name, None), functools.cached_property):
                yield CachedStep(f".{name}"), child
            else:
                yield f".{name}", child


def _named(named: Any) -> tuple[str, Parts]:
    """A class or function is its name, unless another could have that name too, as closures do."""
    if isinstance(named, types.ModuleType):
        return f"module {named.__name__}", ()
    if (owner := owner_of(named)) is not None:
        return f"method {named.__name__}", [(".__self__", owner)]
    parts: list[tuple[str, Any]] = []
    if isinstance(named, types.FunctionType) and not guard.is_importable(named):
        parts += [(".__code__", named.__code__), (".__defaults__", (named.__defaults__, named.__kwdefaults__))]
        for name, cell in zip(named.__code__.co_freevars, named.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                parts.append((f".<closure>.{name}", cell.cell_contents))
    elif isinstance(named, type) and not guard.is_importable(named):
        parts += [(f".{name}", part) for name, part in vars(named).items() if type(part) in _ATOMS]
    return ".".join(guard.name_of(named)).removeprefix("builtins."), parts


def _label_atom(value: Any) -> str:
    kind = type(value)
    if kind is complex:
        return f"complex({_label_atom(value.real)}, {_label_atom(value.imag)})"
    if kind is float and value != value and (bits := struct.pack(">d", value)) != _USUAL_NAN:
        return f"nan with the bits {bits.hex()}"
    if kind is int and value.bit_length() > 256:  # Python refuses to print the longest integers.
        return f"an int of {value.bit_length()} bits, hash {digest(hex(value)).hex()}"
    if kind in (str, bytes, bytearray) and len(value) > 60:
        data = value.encode("utf-8", "surrogatepass") if kind is str else value
        return f"{reprlib.repr(value[:60])} of length {len(value)}, hash {hashlib.sha256(data).hexdigest()[:16]}"
    return ascii(value)


def _tensor(tensor: torch.Tensor) -> tuple[str, Parts]:
    grad = " that requires grad" * tensor.requires_grad
    data = tensor.detach()
    if tensor.is_nested:  # A jagged tensor's attributes are its offsets and caches.
        return f"nested {tensor.layout} tensor{grad}", _entries(data.unbind())
    parts = list(_attributes(tensor, vars(tensor)))
    if tensor.is_quantized:
        per_tensor = tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)
        scheme = (
            "q_scale q_zero_point"
            if per_tensor
            else "q_per_channel_scales q_per_channel_zero_points q_per_channel_axis"
        )
        parts += _results(data, f"int_repr {scheme}")
    elif tensor.is_sparse:
        parts += _results(data.coalesce(), "indices values")
    elif tensor.layout is not torch.strided:
        parts += _entries_under(".<parts>", recipe_of(data)[1])
    else:
        return f"{describe_node(tensor)}{grad}, {'on meta' if tensor.is_meta else _label_data(data)}", parts
    return f"{tensor.layout} {describe_node(tensor)}{grad}", parts


def _array(array: np.ndarray[Any, Any]) -> tuple[str, Parts]:
    dtype, label = array.dtype, describe_node(array)
    parts = [(".dtype.metadata", dict(dtype.metadata))] if dtype.metadata else []
    if dtype.names:  # Field by field, since the padding between them holds anything.
        return label, [*parts, *((f"[{name!r}]", array[name]) for name in dtype.names)]
    if dtype.hasobject:
        return label, [*parts, *_entries_under(".flat", array.ravel().tolist())]
    if dtype.char in "gG" and np.finfo(dtype).nmant == _EXTENDED_MANTISSA:
        cells = np.ascontiguousarray(array, dtype.char).view(np.uint8).reshape(-1, np.dtype("g").itemsize)
        array = cells[:, :_EXTENDED_BYTES]
    elif dtype.isbuiltin == 2:  # Added by another package, and unknown to the buffer protocol.
        array = array.view(f"V{dtype.itemsize}")
    return f"{label}, {_label_data(array)}", parts


def _label_data(array: Any) -> str:
    hashed, stream = hashlib.sha256(), Stream([array])
    for start in range(0, array.nbytes, limits.STAGE_BYTES):
        for span in stream.take(min(limits.STAGE_BYTES, array.nbytes - start)):
            hashed.update(span)
    label = f"hash {hashed.hexdigest()[:16]}"
    with contextlib.suppress(RuntimeError):  # torch has dtypes that no Python number stands for.
        label = f"{array.item()!r}, {label}" if array.shape == () else label
    return label


def _fields(value: Any, names: Iterable[str]) -> list[tuple[str, Any]]:
    return [(f".{name}", getattr(value, name, None)) for name in names]


def _results(value: Any, methods: str) -> list[tuple[str, Any]]:
    return [(f".{name}()", getattr(value, name)()) for name in methods.split()]


def _masked_array(array: Any) -> Parts:
    internal = vars(np.ma.masked_array(())).keys()
    yield from _attributes(array, {name: part for name, part in vars(array).items() if name not in internal})
    yield from [(".mask", np.ma.getmaskarray(array)), *_fields(array, ("data", "hardmask"))]
    yield ".fill_value", None if array is np.ma.masked else array.fill_value


def _pandas_table(table: Any) -> Parts:
    yield from _fields(table, ("index", "attrs", *table._metadata))
    yield ".flags", table.flags.allows_duplicate_labels
    if table.ndim == 1:
        yield ".values", _pandas_values(table)
    else:
        yield ".columns", table.columns
        yield from ((f".iloc[:, {index}]", _pandas_values(column)) for index, (_, column) in enumerate(table.items()))


def _pandas_index(index: Any) -> Parts:
    yield from [(".names", list(index.names)), *_fields(index, ("freqstr",))]
    for level in range(index.nlevels):
        yield f".get_level_values({level})", _pandas_values(index.get_level_values(level))


def _pandas_values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _pandas_array(array: Any) -> Parts:
    """What lies under a missing value is left over from earlier operations."""
    missing = np.asarray(array.isna())
    return [(".dtype", array.dtype), (".isna()", missing), (".dropna()", np.asarray(array[~missing]))]


def _arrow_column(column: Any) -> Parts:
    # A Python time has no nanoseconds.
    is_time = str(column.type).startswith(("time64", "timestamp", "duration"))
    return [(".type", column.type), *_entries((column.cast("int64") if is_time else column).to_pylist())]


def _scipy_matrix(matrix: Any) -> Parts:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    places = np.array(getattr(entries, "coords", None) or (entries.row, entries.col), np.int64)
    return [(".shape", matrix.shape), (".tocoo().coords", places), (".tocoo().data", entries.data)]


# The classes whose pickles show how they are stored or were built, by package and name. Each has its real contents.
_CONTENTS: dict[tuple[str, str], Callable[[Any], Parts]] = {
    ("builtins", "code"): lambda code: _fields(code, ("co_code", "co_consts", "co_names")),
    ("functools", "partial"): lambda call: [
        *_fields(call, ("func", "args", "keywords")),
        *_attributes(call, vars(call)),
    ],
    ("numpy", "MaskedArray"): _masked_array,
    ("pandas", "ExtensionArray"): _pandas_array,
    ("pandas", "ExtensionDtype"): lambda dtype: _fields(dtype, ("name", *dtype._metadata)),
    ("pandas", "Index"): _pandas_index,
    ("pandas", "NDFrame"): _pandas_table,
    ("pathlib", "PurePath"): lambda path: [("", str(path)), *_attributes(path, getattr(path, "__dict__", None))],
    ("pyarrow", "Array"): _arrow_column,
    ("pyarrow", "ChunkedArray"): _arrow_column,
    ("pyarrow", "_Tabular"): lambda table: _fields(table, ("schema", "columns")),
    ("scipy", "_spbase"): _scipy_matrix,
}
