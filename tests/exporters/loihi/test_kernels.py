"""Each compiled kernel against plain NumPy or torch in 64 bits."""

import numpy as np
import pytest
import torch
from scipy import sparse

from snn_exporters.loihi.fixed import Lif
from snn_exporters.loihi.kernels import vnni
from snn_exporters.loihi.kernels.neurons import IntegerNeurons
from snn_exporters.loihi.kernels.sparse import SparseMatrix
from snn_exporters.synapses.maps import Kernel


@pytest.mark.skipif(not vnni.has_vnni(), reason="this CPU has no AVX-512 VNNI")
@pytest.mark.parametrize(("frames", "outputs"), [(1, 5), (7, 70), (8, 64)])
def test_the_vnni_kernel_is_a_convolution(frames, outputs):
    rng = np.random.default_rng(0)
    weight, x = rng.integers(-128, 128, (outputs, 12, 3, 2)), rng.integers(0, 2, (frames, 12, 6, 5))
    expected = torch.conv2d(torch.tensor(x), torch.tensor(weight), stride=2, padding=1).numpy()
    shapes = {"input_shape": x.shape[1:], "output_shape": expected.shape[1:]}
    kernel = Kernel(weight=weight, stride=(2, 2), padding=(1, 1), **shapes)
    found = vnni.VnniSynapses(weight, kernel.sources)(x.reshape(frames, 12, -1).swapaxes(1, 2).astype("u1"))
    np.testing.assert_array_equal(found.swapaxes(1, 2).reshape(expected.shape), expected)


@pytest.mark.parametrize(("shape", "density"), [((37, 5), 0.3), ((3, 90), 0.1), ((32, 32), 0)])
def test_diagonals_hold_any_matrix(shape, density):
    rng = np.random.default_rng(0)
    weight = np.where(rng.random(shape) < density, rng.integers(-128, 128, shape), 0)
    x = rng.integers(-(2**15), 2**15, (3, 1, shape[1]), np.int32)
    np.testing.assert_array_equal(SparseMatrix(sparse.csr_array(weight, dtype="i2"))(x), x[:, 0] @ weight.T)


def test_neurons_follow_the_rule_up_to_and_past_their_24_bits():
    rng, size, steps, limit = np.random.default_rng(0), 1061, 12, 2**23
    du, dv, bias, vth = (rng.integers(0, high, size) for high in (4096, 4096, 4096, 2**17))
    inputs = rng.integers(-(2**17), 2**17, (steps, 2, size)) >> rng.integers(0, 12, size)
    feedback = rng.integers(-127, 128, (2, size))
    lif = Lif(vth=vth, du=du, dv=dv, bias_mant=bias, bias_exp=3, feedback=feedback, inhibition=900)
    neurons = IntegerNeurons(lif, (size,), steps, inhibited=range(10, 12))
    spikes, voltages = np.empty(inputs.shape, np.uint8), np.empty(inputs.shape, np.int32)
    overflows = neurons.run(inputs, neurons.at_rest(2), range(steps), spikes, voltages)
    u = v = before = earlier = wraps = saturations = 0
    for step, given in enumerate(inputs):
        total = given + feedback[0] * before + feedback[1] * earlier - (900 if step >= 10 else 0)
        wide = np.trunc(u * (4095 - du) / 4096) + total * 64
        u = np.where(wide > limit, wide - 2 * limit, np.where(wide <= -limit, wide + 2 * limit, wide))
        free = np.trunc(v * (4096 - dv) / 4096) + u + bias * 8
        wraps, saturations = wraps + (u != wide).sum(), saturations + (abs(free) >= limit).sum()
        v = free.clip(1 - limit, limit - 1)
        earlier, before = before, v > vth * 64
        v[before] = 0
        np.testing.assert_array_equal(spikes[step], before)
        np.testing.assert_array_equal(voltages[step], v)
    assert overflows == (wraps, saturations)
    assert min(wraps, saturations, spikes.sum()) > 100
