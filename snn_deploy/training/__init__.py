"""Losses, attacks and the training loop."""

from snn_deploy.training.adversary import training_attack
from snn_deploy.training.losses import rte_loss, tet_loss, trades_loss

__all__ = ["rte_loss", "tet_loss", "trades_loss", "training_attack"]
