"""Puts the results of a collective into the autograd graph.

A collective is a linear map. Its backward pass is the transposed map, whose own backward pass is the first again, so
derivatives of every order come from the two.
"""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter
from torch.utils.hooks import unserializable_hook

from compmodel import tree
from compmodel.collectives import backward_passes
from compmodel.collectives.call import Call
from compmodel.collectives.linear_maps import LinearMap, Tensors
from compmodel.collectives.tape import Tape, innermost
from compmodel.errors import UsageError
from compmodel.torch_private import current_graph_task, will_execute
from compmodel.wire.copies import Parts

_NO_TAPE = (
    "no gradient can flow back through this result, since the other ranks got None and cannot join the backward pass. "
    "On every rank, make the call inside `with cm.Tape() as tape:`, and run `tape.attach(loss).backward()`."
)
_MESSAGE = (
    "no gradient can flow back to the sender of a message. Send the tensor's detach(). To pass the gradient back by "
    "hand, call requires_grad_() on what arrives, and send its grad."
)
_PARAMETER = (
    "this Parameter is a copy of another rank's, and its gradient would not reach that rank. For gradients to flow, "
    "pass p.view_as(p) or use all_gather_cat. To train the copy, make the call under torch.no_grad()."
)


class _Link(NamedTuple):
    """What a node of the graph knows of its call."""

    linear: LinearMap
    name: str
    """The same on all ranks, and for no other node."""
    where: str
    passes: int | None
    """How many backward passes this process had begun, if that is known."""
    tape: weakref.ref[Tape] | None


class _Collective(torch.autograd.Function):
    """Beside its tensors it takes an anchor and an earlier token, and gives a token. All are zero.

    The anchor puts the results into the graph of a rank that gave nothing differentiable. The tokens chain the nodes
    of successive passes, so that every rank runs the same collectives in each, even one whose gradients are constants.
    """

    @staticmethod
    def forward(ctx: Any, link: _Link, outputs: Tensors, anchor: Any, earlier: Any, *inputs: torch.Tensor) -> Any:
        ctx.link, ctx.devices, ctx.is_first = link, [tensor.device for tensor in inputs], earlier is None
        ctx.save_for_backward(token := torch.zeros((), device="cpu"))
        return token, *(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, of_token: torch.Tensor, *gradients: torch.Tensor) -> Any:
        linear, name, where, passes, recorder = ctx.link
        # A pass that leaves the anchor out was given its inputs, and may have skipped other nodes.
        own = backward_passes.tally(passes, is_partial=not will_execute(ctx.next_functions[0][0]))
        with torch.no_grad():
            results, total = linear.transpose([each.detach() for each in gradients], own, f"backward of {name}")
            backward_passes.check(total, linear.group.ranks, where)
            results = [result.to(device) for result, device in zip(results, ctx.devices, strict=True)]
        token = None
        if torch.is_grad_enabled():
            name, tape = f"collective {linear.group.comm.call_count}", recorder and recorder()
            link = _Link(linear.transposed(), name, where, backward_passes.count(), recorder)
            earlier = ctx.saved_tensors[0] + of_token
            token, *results = _Collective.apply(link, results, _anchor(tape), earlier, *gradients)
            if tape:
                tape.tokens.append(token)
        return None, None, None, None if ctx.is_first else token, *results


class _DeadEnd(torch.autograd.Function):
    """Its results can be read, but a backward pass that reaches them raises."""

    @staticmethod
    def forward(ctx: Any, reason: str, outputs: Tensors, *inputs: torch.Tensor) -> Any:
        ctx.reason = reason
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise UsageError(ctx.reason)


def _anchor(tape: Tape | None = None) -> torch.Tensor:
    return tape.anchor.clone() if tape else torch.zeros((), device="cpu", requires_grad=True)


def link(call: Call, inputs: Tensors, outputs: Tensors, linear: LinearMap, part: str = "") -> list[torch.Tensor]:
    """`outputs`, as one function of `inputs`, so that using any of them runs the transpose exactly once.

    `part` tells apart the links of one call.
    """
    tape = innermost()
    if tape is None and "dst" in call.signature.operation.parameters:
        reason = f"{call.describe()}: {_NO_TAPE}"
        return list(_DeadEnd.apply(reason, outputs, _anchor(), *inputs)) if outputs else []
    passes = backward_passes.count() if inputs else None
    tape = tape if current_graph_task() < 0 else None  # A call that a checkpoint repeats has been recorded.
    node = _Link(
        linear, f"collective {call.number}{part}", call.describe(), passes, weakref.ref(tape) if tape else None
    )
    token, *linked = _Collective.apply(node, outputs, _anchor(tape), None, *inputs)
    if tape:
        tape.tokens.append(token)
    return list(linked)


def link_values(
    call: Call, inputs: Tensors, values: Mapping[int, Parts], linear: LinearMap, part: str = ""
) -> dict[int, Any]:
    """The values, built around tensors that are one function of `inputs`."""
    linked = iter(link(call, inputs, [tensor for each in values.values() for tensor in each.tensors], linear, part))
    return {rank: each.build([next(linked) for _ in each.tensors]) for rank, each in values.items()}


def dead_end(call: Call, parts: Parts) -> Any:
    """The value of a message, whose tensors raise in a backward pass."""
    tensors, build = parts
    return build(_DeadEnd.apply(f"{call.describe()}: {_MESSAGE}", tensors, _anchor()) if tensors else [])


def guard_parameters(call: Call, value: Any) -> None:
    """Make another rank's Parameters raise in a backward pass, but for those in a model.

    A rank's own come back as themselves, so a loss over all of them would give each only a part of its gradient.
    """
    reason = f"{call.describe()}: {_PARAMETER}"

    def refuse(gradient: torch.Tensor) -> None:
        raise UsageError(reason)

    leaves: list[Any] = []
    with contextlib.suppress(RecursionError):  # A value that holds itself can be sent. The leaves found so far will do.
        tree.flatten(value, leaves)
    for leaf in leaves:
        if isinstance(leaf, Parameter) and leaf.requires_grad and not torch.nn.parameter.is_lazy(leaf):
            leaf.register_hook(unserializable_hook(refuse))
