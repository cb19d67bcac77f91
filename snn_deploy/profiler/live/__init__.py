"""Counting on the running model, with no graph. It is taint tracking over PyTorch's ATen calls.

1. `hooks` follows the module calls, and `inputs` tags what the model is given.
2. `dispatch` hands each ATen call to one of the `rules`, which tags the result as spikes, a sum of spikes or
   analog (`tags`).
3. A rule for a layer that costs something measures its input, and leaves a `LayerRecord`.
4. Once a batch has run all its steps, `batch_run` infers the batch axis from those records and `timing`
   has T, from the reading or from `watch.steps`. `layer_counts` applies the conventions to them.
5. `totals` adds the batches up.

docs/live-counting.md follows one model through these stages.
"""
