"""`Tape`, with which a rank joins the backward pass of calls whose results it does not use."""

import threading
from collections.abc import Iterable
from typing import Any, Self

import torch


class _Open(threading.local):
    def __init__(self) -> None:
        self.tapes: list[Tape] = []


_open = _Open()


class Tape:
    """Records the collectives that this thread makes in its `with` block, if gradients flow through them.

    The backward pass of a collective is a collective too. `attach` makes a rank run it even if its loss does not depend
    on the result, as on the ranks that get `None` from `gather` or `reduce`.
    """

    def __init__(self) -> None:
        self.tokens: list[torch.Tensor] = []
        """A zero from each call, which leads to its node in the graph."""
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        """A leaf to which each of those nodes leads."""

    def __enter__(self) -> Self:
        _open.tapes.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open.tapes.remove(self)

    def attach(self, loss: torch.Tensor | float | None = None) -> torch.Tensor:
        """`loss`, whose backward pass also runs that of each call since the last `attach`. `None` stands for zero.

        Those calls include the backward passes of recorded ones, if they ran with `create_graph=True`.
        """
        tokens, self.tokens = self.tokens, []
        zero = sum(tokens, self.anchor.clone())
        return loss + zero.to(loss.dtype) if isinstance(loss, torch.Tensor) else zero + (loss or 0)

    def grad(
        self, loss: torch.Tensor | float | None, inputs: torch.Tensor | Iterable[torch.Tensor], **options: Any
    ) -> tuple[torch.Tensor, ...]:
        """`torch.autograd.grad` of `attach(loss)`. It also runs the calls that none of `inputs` went into."""
        wanted = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        return torch.autograd.grad(self.attach(loss), [*wanted, self.anchor], **options)[:-1]


def innermost() -> Tape | None:
    """The tape that is recording on this thread."""
    return _open.tapes[-1] if _open.tapes else None
