"""What `export`, `simulate` and `check` share: preparing a graph for a target, checking it, and its loss."""
