"""All that lies between two layers of neurons, as one set of synapses. No chip is assumed."""
