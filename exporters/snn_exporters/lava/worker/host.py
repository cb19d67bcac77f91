"""Processes through which the worker streams samples in and potentials out. `Var.get` is too slow."""

import numpy as np
from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort, PyRefPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort, RefPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.process.variable import Var
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

PIPE_DEPTH = 2


class Feed(AbstractProcess):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.pipe, self.s_out = InPort(shape), OutPort(shape)
        self.pipe.flag_external_pipe(PIPE_DEPTH)


class PotentialProbe(AbstractProcess):
    def __init__(self, variable: Var) -> None:
        super().__init__()
        self.state, self.pipe = RefPort(variable.shape), OutPort(variable.shape)
        self.state.connect_var(variable)
        self.pipe.flag_external_pipe(PIPE_DEPTH)


def models(fixed: bool) -> dict[type, type]:
    dtype = np.int32 if fixed else float

    @implements(proc=Feed, protocol=LoihiProtocol)
    @requires(CPU)
    class FeedModel(PyLoihiProcessModel):
        pipe = LavaPyType(PyInPort.VEC_DENSE, dtype)
        s_out = LavaPyType(PyOutPort.VEC_DENSE, dtype)

        def run_spk(self) -> None:
            self.s_out.send(self.pipe.recv())

    @implements(proc=PotentialProbe, protocol=LoihiProtocol)
    @requires(CPU)
    class ProbeModel(PyLoihiProcessModel):
        state = LavaPyType(PyRefPort.VEC_DENSE, dtype)
        pipe = LavaPyType(PyOutPort.VEC_DENSE, dtype)

        def post_guard(self) -> bool:
            return True

        def run_post_mgmt(self) -> None:
            self.pipe.send(self.state.read())

    return {Feed: FeedModel, PotentialProbe: ProbeModel}
