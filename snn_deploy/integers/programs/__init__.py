"""A program in integers of any widths, in which no input can overflow."""
