"""Sees that a rank has exited without ever joining, which leaves no trace in the job's store."""

import psutil

# Only torchrun's agent sets this one. Many tools set the others.
_AGENTS_MARK = "TORCHELASTIC_ERROR_FILE"


def some_have_exited(local_ranks: int) -> bool:
    """Whether torchrun started this very process, and now has fewer than `local_ranks` of them."""
    try:
        this = psutil.Process()
        agent = this.parent()
        if agent is None or _AGENTS_MARK not in this.environ() or _AGENTS_MARK in agent.environ():
            return False
        if not any(word in " ".join(agent.cmdline()) for word in ("torchrun", "torch.distributed", "accelerate")):
            return False
        return sum(child.status() != psutil.STATUS_ZOMBIE for child in agent.children()) < local_ranks
    except psutil.Error:
        return False
