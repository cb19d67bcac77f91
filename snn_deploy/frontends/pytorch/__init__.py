"""Capture: from a PyTorch model to a graph, by what the model computes and not by its classes.

`snn_deploy.watch` runs the model. `search` tries each way in which it may take the data, and an
`attempt` at one of them goes through:

1. `tracing/` writes one run of the model down as a program of a few kinds of operation.
2. `rolling/` finds the T copies of each layer in that program, and `neurons/` their dynamics.
3. `assembly/` turns the rolled layers into the nodes of a graph.
4. `checking` compares the graph with the model on other samples.

docs/capture.md follows one model through these stages.
"""
