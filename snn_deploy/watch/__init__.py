"""Run a private copy of the user's model, and watch it. Capture and live counting both build on this.

- `harness` calls a fresh copy (`copying`) from its initial `state`, with the user's `settings`, on any of
  their `devices` and at any `batch_size`. `feeding` lays the samples out, and `outputs` picks the result.
- `aten` has the dispatch mode and the kinds of ATen operator; `sites` says where a call was made, and
  `storage` where a tensor lies.
- `hidden` follows work that no ATen call shows, and `compiled` undoes `torch.compile` and TorchScript.
- A `watcher` runs it from a clean state. `carrying` follows its state, and `steps` counts T from that.
"""
