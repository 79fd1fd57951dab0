"""A model's copy on one rank: plain, or inside torch's DDP."""

import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from compmodel.api import broadcast
from compmodel.errors import UsageError
from compmodel.reporting import call_site
from compmodel.training.gradients.autograd import unfrozen, zero_gradient
from compmodel.training.gradients.averager import Averager
from compmodel.training.gradients.means import average
from compmodel.training.gradients.slots import Slot, can_learn, is_left_alone, leave_alone, slot_of
from compmodel.training.modules import is_dense, place_of

_HOOKED = "compmodel: DDP has a hook here"


def ignored_names(module: nn.Module) -> frozenset[str]:
    """The tensors that the program has told DDP to leave alone, because they differ between the ranks."""
    return frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


class PlainReplica:
    """A model without a wrapper, whose gradients the averager handles."""

    def __init__(self, module: nn.Module, averager: Averager, shares_buffers: bool) -> None:
        self.is_armed = False
        self._averager, self._module = averager, weakref.ref(module)
        ignored = ignored_names(module)
        self.slots = averager.watch(p for name, p in module.named_parameters() if name not in ignored and can_learn(p))
        for slot in self.slots:
            slot.replica, slot.is_ddps = self, False
        for name, parameter in module.named_parameters():
            if name in ignored:
                leave_alone(parameter)
        # Buffers that are not saved are caches, which may well differ in size between the ranks.
        saved = module.state_dict(keep_vars=True).keys() - ignored if shares_buffers else ()
        places = [
            place_of(module, name) for name, buffer in module.named_buffers() if name in saved and is_dense(buffer)
        ]
        self._buffers = [(weakref.ref(owner), attribute) for owner, attribute in places]

    def is_paused(self) -> bool:
        """There is no DDP to be told."""
        return False

    def complete(self) -> dict[Slot, bool]:
        """There is nothing to finish."""
        return {}

    def check_parameters(self) -> None:
        """Raise for a parameter that was put in later, as by `load_state_dict(assign=True)` or an adapter."""
        for name, parameter in module.named_parameters() if (module := self._module()) is not None else ():
            if parameter.grad is not None:
                self._check_watched(name, parameter)

    def _check_watched(self, name: str, parameter: torch.Tensor) -> None:
        if slot_of(parameter) is None and not is_left_alone(parameter):
            self._refuse(name, "put into the model", "Change the model first, or pass its optimizer to cm.auto_optim.")

    def _refuse(self, name: str, fault: str, remedy: str) -> NoReturn:
        raise UsageError(
            f"rank {self._averager.world.global_rank}, at {call_site()}: {name} was {fault} after cm.auto_model, "
            f"so its gradient is not averaged. {remedy}"
        )

    def end_step(self) -> None:
        """Give every rank the buffers of rank 0."""
        kinds: dict[object, list[torch.Tensor]] = {}
        for owner, attribute in self._buffers:
            if (buffer := getattr(owner(), attribute, None)) is not None:
                # Through `data`, so that a graph that has saved a buffer can still be differentiated.
                kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
        if not kinds:
            return
        # Batch norms have hundreds of tiny buffers, which torch joins and splits faster than Python can list them.
        world, flats = self._averager.world, list(map(_flatten_dense_tensors, kinds.values()))
        broadcast(flats, 0, inplace=True, group=world, tag="buffers")
        if world.global_rank:
            for flat, buffers in zip(flats, kinds.values(), strict=True):
                torch._foreach_copy_(buffers, _unflatten_dense_tensors(flat, buffers))


class DdpReplica(PlainReplica):
    """A model inside DDP. It makes up for parameters that a pass left out, without DDP's search of the graph.

    DDP averages one backward pass after each of its forward passes. The averager takes any other, such as a second
    one through the same graph, or one that began at a method of the inner module.
    """

    def __init__(self, ddp: DistributedDataParallel, averager: Averager, shares_buffers: bool) -> None:
        super().__init__(ddp.module, averager, shares_buffers)
        self._ddp = weakref.ref(ddp)
        self._buckets: list[tuple[torch.Tensor, torch.futures.Future[torch.Tensor]]] = []
        self._has_chosen_route = False
        self._fills_gaps = not (ddp.find_unused_parameters or ddp.static_graph)
        # DDP never looks again at a parameter that is frozen now. If it thaws, the averager takes it.
        self._own = [slot for slot in self.slots if (p := slot.parameter()) is not None and p.requires_grad]
        for slot in self._own:
            slot.is_ddps = True
            _accumulator(slot.parameter())[_HOOKED] = True
        embeddings = [part for part in ddp.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {slot_of(embedding.weight) for embedding in embeddings if embedding.sparse}
        _ddp_replicas[ddp] = self
        ddp.register_forward_pre_hook(_before_forward)

    def prepare(self, ddp: DistributedDataParallel) -> None:
        """Follow DDP, which decides in the forward pass whether the backward pass will average."""
        if not self._has_chosen_route:
            self._has_chosen_route = True
            self._choose_route(ddp)
        self._check_first_parameter(ddp)
        self.is_armed = (self.is_armed or ddp.require_backward_grad_sync) and not ddp._join_config.enable

    def is_paused(self) -> bool:
        """Under `join` too: ranks that have run out of data answer DDP's own calls, and no others."""
        ddp = self._ddp()
        return bool(ddp and (not ddp.require_backward_grad_sync or ddp._join_config.enable))

    def complete(self) -> dict[Slot, bool]:
        """Give DDP zeros for the parameters that it is still waiting for."""
        self.is_armed = False
        left_out = [slot for slot in self._own if slot.last_used_in != self._averager.round]
        if not (left_out and self._fills_gaps):
            return {}
        parameters = {slot: parameter for slot in left_out if (parameter := slot.parameter()) is not None}
        had_gradient = {slot: parameter.grad is not None for slot, parameter in parameters.items()}
        zeros = [zero_gradient(parameter, slot in self._sparse) for slot, parameter in parameters.items()]
        with unfrozen(parameters.values()):
            torch.autograd.backward(list(parameters.values()), zeros)
        return had_gradient

    def end_step(self) -> None:
        """Do now what DDP would in the next forward pass, where it hangs if only some ranks go on to evaluate."""
        super().end_step()
        if self._fills_gaps and not self.is_armed and (ddp := self._ddp()):
            ddp.reducer._rebuild_buckets()  # Only the first call communicates.

    def _check_first_parameter(self, ddp: DistributedDataParallel) -> None:
        """If the whole model has changed, no gradient will come to say so."""
        for name, parameter in ddp.module.named_parameters():
            if parameter.requires_grad:
                self._check_watched(name, parameter)
                if (slot := slot_of(parameter)) and slot.is_ddps and _HOOKED not in _accumulator(parameter):
                    self._refuse(name, "cast or moved", "Do that first, or call cm.auto_model on cm.unwrap(model).")
                return

    def _choose_route(self, ddp: DistributedDataParallel) -> None:
        """Not before the first step: DDP takes one hook for good, and the program's or `auto_optim`'s may yet come."""
        if ddp._comm_hooks or getattr(ddp, "skip_all_reduce_unused_params", False):
            return
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks  # Only in builds that have DDP.

        # DDP's buckets mix the parameters of all optimizers, so the first that asks for compression decides.
        wire_dtype = next((slot.wire_dtype for slot in self._own if slot.wire_dtype), None)
        torchs = {torch.float16: default_hooks.fp16_compress_hook, torch.bfloat16: default_hooks.bf16_compress_hook}
        # torch's own SyncBatchNorm communicates in the backward pass, on DDP's group. A rank that has left a parameter
        # out would send its buckets after that, and the others before.
        must_defer = any(isinstance(part, nn.SyncBatchNorm) for part in ddp.modules())
        is_on_one_host = ddp.device_type == "cpu" and self._averager.world.transport.startswith("shared memory")
        if (
            wire_dtype in torchs
            and ddp.device_type == "cuda"
            and "nccl" in dist.get_backend_config()
            and not must_defer
        ):
            ddp.register_comm_hook(ddp.process_group, torchs[wire_dtype])
        elif wire_dtype or must_defer or is_on_one_host:
            ddp.register_comm_hook(wire_dtype, self._reduce_bucket)

    def _reduce_bucket(
        self, wire_dtype: torch.dtype | None, bucket: dist.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        """DDP's hook. It sends all buckets with the last, so that none comes between the pass's other collectives."""
        if bucket.index() == 0:  # A pass that raised may have left some.
            self._buckets = []
        buffer = bucket.buffer()
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=[buffer.device] if buffer.is_cuda else None
        )
        self._buckets.append((buffer, future))
        if bucket.is_last():
            buckets, self._buckets = self._buckets, []
            tag = f"gradients of parameters {self.slots[0].number} to {self.slots[-1].number}"
            means = average([buffer for buffer, _ in buckets], self._averager.world, wire_dtype, tag)
            for (_, waiting), mean in zip(buckets, means, strict=True):
                waiting.set_result(mean)
        return future


# Not on the hook, which must survive `copy.deepcopy` and `torch.save` of the model.
_ddp_replicas: "weakref.WeakKeyDictionary[nn.Module, DdpReplica]" = weakref.WeakKeyDictionary()


def is_ours(ddp: DistributedDataParallel) -> bool:
    """Whether `auto_model` made it."""
    return ddp in _ddp_replicas


def _accumulator(parameter: Any) -> dict[Any, Any]:
    """The notes on the node at which DDP hears of a gradient. A cast or a move makes a new node, and DDP goes deaf."""
    with torch.enable_grad():
        return get_gradient_edge(parameter).node.metadata  # type: ignore[return-value]


def _before_forward(ddp: Any, inputs: object) -> None:
    if torch.is_grad_enabled() and (replica := _ddp_replicas.get(ddp)):
        replica.prepare(ddp)
