"""The network in integers: int8 weights with a scale for each channel, and 32-bit states."""
