"""Compiled CPU kernels. Each result has one fixed order of summation, whatever the batch or the threads.

The names here let a target write kernels for its own integers.
"""

from snn_deploy.engine.kernels.code import INT32, LANES, Array, Code, Value, Variable
from snn_deploy.engine.kernels.layout import aligned
from snn_deploy.engine.kernels.native import Call
from snn_deploy.engine.kernels.synapses import PackedWeights

__all__ = ["INT32", "LANES", "Array", "Call", "Code", "PackedWeights", "Value", "Variable", "aligned"]
