"""Work that one rank does alone, or before the others."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

from compmodel.api import Timeout, all_gather
from compmodel.errors import Error, MismatchError, PeerError
from compmodel.reporting import call_site
from compmodel.runtime import getters
from compmodel.runtime.session import describe_failure, joined

_P = ParamSpec("_P")
_T = TypeVar("_T")


# fmt: off
@overload
def one_rank_only[**P, T](rank: Callable[P, T], /) -> Callable[P, T | None]: ...
@overload
def one_rank_only(rank: int = 0, with_barrier: bool = False, *, timeout: Timeout = None) -> Callable[[Callable[_P, _T]], Callable[_P, _T | None]]: ...  # noqa: E501
# fmt: on
def one_rank_only(rank: Any = 0, with_barrier: bool = False, *, timeout: Timeout = None) -> Any:
    """Decorate a function so that it runs on `rank` alone, and returns `None` on the others.

    With `with_barrier`, the others wait for it, and raise `PeerError` with its traceback if it raises.
    `timeout` is how many seconds they wait, and implies `with_barrier`.
    """
    if callable(rank):  # Used without brackets.
        return one_rank_only(0, with_barrier, timeout=timeout)(rank)
    waits = with_barrier or timeout is not None

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
        tag = f"one_rank_only({rank})"

        @functools.wraps(function)
        def on_one_rank(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
            is_chosen = _is_chosen(rank, local=False)
            with _taking_turns(is_chosen, tag, timeout) if waits else contextlib.nullcontext():
                return function(*args, **kwargs) if is_chosen else None

        return on_one_rank

    return decorate


@contextlib.contextmanager
def one_rank_first(rank: int = 0, local: bool = False, *, timeout: Timeout = None) -> Iterator[None]:
    """Run the block on `rank` first, and then on the others, as when filling a cache. It must make no collective.

    With `local`, the rank of that local number goes first on every node. If it raises, the others skip the block and
    raise `PeerError` with its traceback. `timeout` is how many seconds they wait.
    """
    joined(timeout)  # Local ranks are not always known before.
    with _taking_turns(_is_chosen(rank, local), f"one_rank_first({rank}{', local=True' * bool(local)})", timeout):
        yield


def _is_chosen(rank: Any, local: bool) -> bool:
    count = getters.get_nproc_per_node() if local else getters.get_world_size()
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or not 0 <= int(rank) < count:
        raise ValueError(f"rank={rank!r} is not a {'local ' * bool(local)}rank here. Pass one from 0 to {count - 1}.")
    return int(rank) == (getters.get_local_rank() if local else getters.get_rank())


@contextlib.contextmanager
def _taking_turns(is_first: bool, tag: str, timeout: Timeout) -> Iterator[None]:
    """All ranks meet once: the first ones after the block, and the others before it."""
    joined(timeout)  # Or else the others would wait in the backend's start-up, which cannot say for whom.

    def meet(failure: str | None) -> None:
        for rank, traceback in enumerate(all_gather(failure, tag=tag, timeout=timeout)):
            if traceback:
                raise PeerError(
                    f"rank {rank} raised in {tag}, for which rank {getters.get_rank()} waited at {call_site()}:\n"
                    f"{traceback}",
                    ranks=[rank],
                )

    if not is_first:
        meet(None)
        yield
        return
    try:
        yield
    except BaseException as error:
        # A collective in the block has met the others in place of this one, and they have raised already.
        if not isinstance(error, MismatchError):
            with contextlib.suppress(Error):  # The block's own error says more.
                meet(describe_failure(error))
        raise
    meet(None)
