"""Loihi's integer arithmetic, compiled for this CPU. Arrays are [steps, batch, positions, channels]."""
