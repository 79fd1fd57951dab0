"""Keeps torch's compilers out of compmodel's calls, which move raw memory that no graph can hold."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame

is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def never_compiled(function: _Function) -> _Function:
    """Make `torch.compile` break its graph at `function`, and run it and all that it calls as plain Python.

    `torch.compiler.disable` does the same with a wrapper, which costs as much as a barrier, and imports the compiler.
    """
    if not hasattr(_frames, "set_code_exec_strategy"):  # Before torch 2.7.
        return torch._disable_dynamo(function)  # type: ignore[return-value]
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
