"""Counting on the running model, with no graph.

`watcher` sees each module call and ATen call. `flow` and `arithmetic` keep a tag on every tensor that
depends on the data. `synapses` and `layers` measure what is charged. `run` applies the conventions once a
batch has run all its steps, and `ledger` adds the batches up.
"""
