"""The table of operations. Each class states its shape, its signal, its value and its cost, once.

A node describes one time step of one sample: shapes have no batch or time axis. Parameters are float32.
A per-element parameter has one axis for each axis of the node's shape, of that length or of length 1.
"""

from snn_deploy.ir.nodes.arithmetic import Add, Affine, Elementwise, Product
from snn_deploy.ir.nodes.base import OPERATIONS, Node, Parameters, Signal, per_element
from snn_deploy.ir.nodes.matrices import Linear, MatMul
from snn_deploy.ir.nodes.neurons import Cell, Dynamics, Integrator, Neuron, Reset, Stateful
from snn_deploy.ir.nodes.reductions import Normalise, Reduce, Reduction, Softmax
from snn_deploy.ir.nodes.sliding import AvgPool, Conv, Conv3d, MaxPool, Pool
from snn_deploy.ir.nodes.sources import Input, Valid
from snn_deploy.ir.nodes.time import Delay, Shift, Window, shifted
from snn_deploy.ir.nodes.wiring import Gather, Reshape, Wiring
from snn_deploy.ir.windows import Padding, Shape

__all__ = [
    "OPERATIONS",
    "Add",
    "Affine",
    "AvgPool",
    "Cell",
    "Conv",
    "Conv3d",
    "Delay",
    "Dynamics",
    "Elementwise",
    "Gather",
    "Input",
    "Integrator",
    "Linear",
    "MatMul",
    "MaxPool",
    "Neuron",
    "Node",
    "Normalise",
    "Padding",
    "Parameters",
    "Pool",
    "Product",
    "Reduce",
    "Reduction",
    "Reset",
    "Reshape",
    "Shape",
    "Shift",
    "Signal",
    "Softmax",
    "Stateful",
    "Valid",
    "Window",
    "Wiring",
    "per_element",
    "shifted",
]
