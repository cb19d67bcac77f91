"""Counting on the running model, with no graph. It is taint tracking over PyTorch's ATen calls.

1. `hooks` follows the module calls, and tags the model's inputs.
2. `dispatch` hands each ATen call to a rule, which tags the result as spikes, a sum of spikes or analog
   (`tags`). The rules are in `arithmetic`, `moves`, `layers`, `synapses`, `broadcasts` and `fused`.
3. A rule for a layer that costs something measures its input, and leaves a `LayerRecord`.
4. Once a batch has run all its steps, `batch_run` infers the batch axis and T from those records, and
   `layer_counts` applies the conventions to them.
5. `totals` adds the batches up.
"""
