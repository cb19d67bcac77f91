"""Settles the reading from evidence: what the user said, a file, the model, the labels, and conventions."""
