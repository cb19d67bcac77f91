"""What every target's integers have in common. The widths and the arithmetic belong to the target."""

from snn_deploy.integers.network import IntegerNetwork, QuantisedLayer, Rounding

__all__ = ["IntegerNetwork", "QuantisedLayer", "Rounding"]
