"""Models and optimizers whose gradients are averaged over the ranks."""

from compmodel.training.gradients.auto import auto_model, auto_optim, no_sync

__all__ = ["auto_model", "auto_optim", "no_sync"]
