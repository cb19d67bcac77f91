"""What the hardware holds and does, before any text is printed."""
