"""The rules for ATen calls. Each takes a `TaggedCall`, tags its result, and records what it costs."""
