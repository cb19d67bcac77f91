"""Train a copy of the user's model to meet a budget, with the original as its teacher.

- `runner` runs a model with gradients. `products` finds its weights at work, `surrogates` gives gradients to
  spikes that have none, and `student` makes a trainable model of it, whose `weights` are pruned and rounded.
- `measuring` gives the true costs, which `estimates` follow between two measurements. `pruning` takes the
  weights that save most for the least harm, and `imitation` is the loss.
- `lesson` joins these for the training loop, within the `budgets`. `result` is what the user gets.
"""
