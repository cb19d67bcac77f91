"""Attacks on a network, and what they show."""
