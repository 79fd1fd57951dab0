"""What a rank can know without communicating. One rank alone may ask, before `initialize` too."""

import socket
import sys

import torch

from compmodel.errors import SetupError
from compmodel.runtime import default_group, detection, inheritance, registry
from compmodel.runtime.session import active
from compmodel.topology import Topology
from compmodel.torch_private import backend_obstacle, never_compiled
from compmodel.transport import features


def topology() -> Topology:
    """This rank's place, with `None` for what is not known yet."""
    session = active()
    if session:
        return session.model.topology
    return inheritance.inherited() or inheritance.bequeath(detection.detect().topology)


def _known(field: str) -> int:
    value: int | None = getattr(topology(), field)
    if value is None:
        raise SetupError(
            f"{field} is not known yet: {detection.detect().launcher} does not give it. "
            "Call cm.initialize() on every rank first, which finds it from their hosts."
        )
    return value


@never_compiled
def get_rank() -> int:
    """This rank's number in the job."""
    return topology().rank


@never_compiled
def get_world_size() -> int:
    """The number of ranks in the job."""
    return topology().world_size


@never_compiled
def get_local_rank() -> int:
    """This rank's number among those on its node."""
    return _known("local_rank")


@never_compiled
def get_nproc_per_node() -> int:
    """The number of ranks on this rank's node. Other nodes may have more or fewer."""
    return _known("nproc_per_node")


@never_compiled
def get_nnodes() -> int:
    """The number of nodes in the job."""
    return _known("nnodes")


@never_compiled
def get_node_rank() -> int:
    """The number of this rank's node."""
    return _known("node_rank")


@never_compiled
def hostname() -> str:
    """The name of this rank's host."""
    return socket.gethostname()


@never_compiled
def backend() -> str:
    """The name of the backend that is running, or of the one that the first collective would start."""
    session = active()
    return session.name if session else registry.choose(registry.AUTO, detection.detect())[0]


@never_compiled
def device() -> torch.device:
    """The device on which this rank should compute."""
    session = active()
    return session.model.device if session else registry.load(backend()).device_for(topology())


@never_compiled
def get_transport() -> str:
    """What carries the job's data, `shared memory` or `backend`, and in brackets why."""
    session = active()
    return session.world.transport if session else "not chosen yet (the first collective chooses)"


def missing_features() -> dict[str, str]:
    """What cannot work in this process, each with the reason."""
    obstacles = {'the torch backend "compmodel"': backend_obstacle(), "torch's default group": default_group.obstacle()}
    return {feature: reason for feature, reason in obstacles.items() if reason} | features.missing()


def configuration() -> dict[str, str]:
    """What `show_config` prints."""
    session = active()
    launch = session.launch if session else detection.detect()
    name, reason = (session.name, session.reason) if session else registry.choose(registry.AUTO, launch)
    place = {field.replace("_", " "): "not known yet" if n is None else str(n) for field, n in vars(topology()).items()}
    try:
        own_device = str(device())
    except SetupError:
        own_device = "not known yet"
    choices = {"launcher": launch.launcher, "backend": f"{name} ({reason})", "transport": get_transport()}
    missing = "; ".join(f"{feature} ({why})" for feature, why in missing_features().items()) or "nothing"
    return {**choices, "device": own_device, "hostname": hostname(), **place, "missing": missing}


@never_compiled
def show_config() -> None:
    """Print the launcher, backend and transport, why they were chosen, this rank's place, and what is missing."""
    # One write, so that the ranks' reports do not interleave.
    sys.stdout.write("".join(f"{name}: {value}\n" for name, value in configuration().items()))
    sys.stdout.flush()
