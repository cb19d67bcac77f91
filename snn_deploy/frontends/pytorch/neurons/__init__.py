"""Recognise a neuron in the element-wise operations of T steps: as a LIF rule, or as a formula."""
