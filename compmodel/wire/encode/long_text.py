"""Very long strings inside a container. Pickle would hold a second copy of each, on both sides.

Only a hook that pickle calls for every object can take them out, and that would halve its speed. So the hook is used
only when a look at the value's first objects finds such a string.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

from compmodel import limits
from compmodel.wire.encode.pickler import Pickler

_LOOKED_AT = 256
_SEQUENCES = (list, tuple)
_ATOMS = frozenset({int, float, bool, type(None)})


def holds_long_text(value: Any) -> bool:
    """Whether one of the first objects in `value`, breadth first, is a very long string."""
    nodes = [value]
    for node in nodes:
        kind = type(node)
        if kind is str:
            if len(node) > limits.LONG_TEXT:
                return True
        elif kind not in _ATOMS and len(nodes) < _LOOKED_AT:
            if not isinstance(node, _SEQUENCES):
                node = dict.values(node if isinstance(node, dict) else _attributes(node))  # noqa: PLW2901
            nodes += node if len(node) < _LOOKED_AT else islice(node, _LOOKED_AT)
    return False


def _attributes(node: Any) -> dict[str, Any]:
    attributes = getattr(node, "__dict__", None)
    return attributes if type(attributes) is dict else {}


class TextPickler(Pickler):
    """Hands each very long string to `send`, and writes its number in the skeleton."""

    def __init__(self, write: Callable[[Any], object], send: Callable[[str], object]) -> None:
        super().__init__(write)
        self._send = send
        self._sent: dict[int, tuple[int, str]] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Pickle calls this for every object."""
        if type(value) is not str or len(value) <= limits.LONG_TEXT:
            return None
        if id(value) not in self._sent:
            self._sent[id(value)] = len(self._sent), value
            self._send(value)
        return self._sent[id(value)][0]
