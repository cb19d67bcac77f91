"""Loihi: the network as populations and projections, its integers, and their reference engine."""
