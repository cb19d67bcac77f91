"""Call a private copy of the user's model: its data layout, its initial state and its output."""
