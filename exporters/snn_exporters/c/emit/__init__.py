"""Turns a program into the text of its header and its source file."""
