"""Models and optimizers whose gradients are averaged over the ranks."""

from compmodel.training.gradients.accumulation import accumulate
from compmodel.training.gradients.auto import auto_model, auto_optim, no_sync
from compmodel.training.gradients.loss import loss_weight

__all__ = ["accumulate", "auto_model", "auto_optim", "loss_weight", "no_sync"]
