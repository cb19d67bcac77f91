"""Translate torch's ATen calls into the operations of a traced program."""
