"""Turn rolled layers into the nodes, the readout and the head of a graph."""
