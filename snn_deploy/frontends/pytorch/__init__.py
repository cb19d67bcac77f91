"""Capture: from a PyTorch model to a graph, by what the model computes and not by its classes.

`search` tries each way in which the model may take the data. An `attempt` at one of them goes through:

1. `running/` calls a private copy of the model.
2. `tracing/` writes one such run down as a program of a few kinds of operation.
3. `rolling/` finds the T copies of each layer in that program, and `neurons/` their dynamics.
4. `assembly/` turns the rolled layers into the nodes of a graph.
5. `checking` compares the graph with the model on other samples.

docs/capture.md follows one model through these stages.
"""
