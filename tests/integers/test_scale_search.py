import numpy as np

from snn_deploy import ir
from snn_deploy.integers.calibration import calibrate
from snn_deploy.integers.search import least_error, row_steps
from tests.support.graphs import Builder


def test_a_weight_is_clipped_only_if_its_input_is_silent():
    weights = np.array([[500, 0.3, -0.127, 0.05], [0, 0, 0, 0]])
    np.testing.assert_allclose(row_steps(weights, np.array([0, 1, 1, 1]), 127), [0.3 / 127, 1])
    np.testing.assert_allclose(row_steps(weights, np.ones(4), 127), [500 / 127, 1])


def test_a_later_candidate_must_be_clearly_better():
    assert least_error([10, 9.5, 12], float) == 10
    assert least_error([10, 12, 5, 4.9], float) == 5


def test_peaks_against_a_count_by_hand():
    net = Builder((2,), steps=3)
    x = net.neuron(net.input, decay=1, gain=2, reset=ir.Reset.SUBTRACT, reset_value=1.0)
    peaks, reference = calibrate(net.graph(x), np.array([[0.75, -1], [0.25, 0]], np.float32), [x.name])
    assert peaks.currents[x.name].tolist() == [1.5, 2]
    assert peaks.potentials[x.name].tolist() == [2.5, 6]
    assert reference.spikes[x.name][:, :, 0].tolist() == [[True, False], [True, False], [True, True]]
