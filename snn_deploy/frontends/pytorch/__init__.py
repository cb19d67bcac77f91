"""Capture: from a PyTorch model to a graph, by what the model computes and not by its classes.

`snn_deploy.settling` has found how the model takes its data, and its T. `capture` then goes through:

1. `tracing/` writes one run of the model down as a program of a few kinds of operation.
2. `rolling/` finds the T copies of each layer in that program, and `neurons/` their dynamics.
3. `assembly/` turns the rolled layers into the nodes of a graph.
4. `checking` compares the graph with the model on other samples.

docs/capture.md follows one model through these stages.
"""
