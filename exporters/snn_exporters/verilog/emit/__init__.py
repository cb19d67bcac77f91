"""Prints the modules of a design."""
