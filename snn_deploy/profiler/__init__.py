"""Counts operations and spikes, and prices them.

- On a graph, `structure` gives what no data changes, and `meter` runs the batches, with `addends`.
- `live/` counts on the running model. `audit` runs it once, to see whether a graph would count as it does.
- Both apply the `conventions`, and fill a `tally`. `summary` prices its `actions`, and gives the `result`.
"""
