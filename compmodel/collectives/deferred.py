"""The result of an async call through which gradients flow. The thread that first asks for it puts it into the graph.

Autograd orders a backward pass by when each thread made its nodes. Nodes that a helper thread makes on one rank, and
the program's on another, would run their collectives in different orders.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from compmodel.errors import MismatchError
from compmodel.reporting import rank_table
from compmodel.tree.pairing import Disagreement


class Deferred:
    """Stands for the result in a future, whose `result` calls `get`."""

    def __init__(self, call: Any, finish: Callable[[], Any]) -> None:
        self._where, self._finish, self._lock = call.describe(), finish, threading.Lock()
        self._outcome: tuple[Any, Exception | None] | None = None

    def get(self) -> Any:
        """The result, which is made once."""
        with self._lock:
            if self._outcome is None:
                self._outcome = self._make()
                del self._finish
        result, error = self._outcome
        if error:
            raise error
        return result

    def _make(self) -> tuple[Any, Exception | None]:
        try:
            with torch.inference_mode(False), torch.enable_grad():  # As when the call was made.
                return self._finish(), None
        except Disagreement as differ:  # Every rank has all the values, and so finds it too.
            table = rank_table({rank: (text,) for rank, text in differ.found.items()})
            text = f"{self._where}: the ranks' values differ at {differ.where}:\n{table}\n{differ.remedy}"
            return None, MismatchError(text, ranks=list(differ.found))
        except Exception as error:
            return None, error


def in_callers_graph(call: Any, finish: Callable[[], Any]) -> Callable[[], Any]:
    """The `finish` of a call through which gradients flow. One that writes into the caller's tensors cannot wait."""
    if call.is_async and torch.is_grad_enabled() and not call.signature.inplace:
        return lambda: Deferred(call, finish)
    return finish
