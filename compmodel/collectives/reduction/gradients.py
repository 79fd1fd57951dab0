"""Puts the dense results of a reduction into the autograd graph.

A sum or a mean is a linear map. For any other op, the ranks gather the leaves, and autograd follows the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch

from compmodel.collectives.autograd import link
from compmodel.collectives.call import Call
from compmodel.collectives.linear_maps import summing
from compmodel.collectives.ops.all_gather import all_gather
from compmodel.collectives.reduction.kernels import counted, reduce_values, scaled
from compmodel.collectives.reduction.plan import Plan, Work
from compmodel.collectives.signature import Operation
from compmodel.wire.encode.recipes import is_in_graph


def follow(
    call: Call, all_reduce: Operation, plan: Plan, work: Work, leaves: list[Any]
) -> Callable[[list[Any]], list[Any]]:
    """The last of a reduction's communication. Returns what links the results, which a rank may have none of."""
    inputs = {position: leaves[plan.indices[position]] for position in plan.differentiable}
    # Another rank's leaf is differentiable, but this one's may be a Parameter.
    inputs = {position: leaf if is_in_graph(leaf) else leaf.detach() for position, leaf in inputs.items()}
    sums = [position for position, op in plan.differentiable.items() if op in ("sum", "mean")]
    others = [position for position, op in plan.differentiable.items() if op not in ("sum", "mean")]
    gathered = all_gather(call, [inputs[position] for position in others], ", gathered") if others else None

    def linked(results: list[Any]) -> list[Any]:
        if sums:
            own, shares = [inputs[position] for position in sums], [_share(call, plan, work, p) for p in sums]
            linear = summing(call.group, all_reduce, own, shares, plan.gets_result)
            outputs = link(call, own, [results[position] for position in sums if results], linear)
            for position, output in zip(sums, outputs, strict=False):
                results[position] = output
        rows = gathered() if gathered else []
        for index, position in enumerate(others if results else ()):
            like = results[position]
            # Copies, since a write in place must not reach what autograd saves.
            dtype = call.signature.wire_dtype if like.is_floating_point() else None
            operands = [rows[rank][index].to(like.device, dtype, copy=True) for rank in plan.dense[position].holders]
            results[position] = reduce_values(plan.differentiable[position], operands, None).to(like.dtype)
        return results

    return linked if torch.is_grad_enabled() else lambda results: results


def _share(call: Call, plan: Plan, work: Work, position: int) -> float:
    """The factor of this rank's leaf in a result."""
    weights = counted(plan.dense[position].holders, work.weights)
    factors = dict(zip(weights, scaled(list(weights.values())), strict=True))
    own = factors.get(call.comm.rank, 0.0)
    return own / sum(factors.values()) if plan.differentiable[position] == "mean" else float(own > 0)
