from pathlib import Path

import numpy as np
import pytest

import snn_deploy
from snn_exporters.lava.fit import layer_fits, load_chip
from snn_exporters.lava.packing import KernelLoad, LayerLoad, MatrixLoad, pack_in_tiles
from snn_exporters.lava.wiring import manifest_of
from snn_exporters.netx.stored import stored_network

FIXTURES = Path(__file__).parents[2] / "fixtures"


def dense(outputs, inputs, precision=8):
    return LayerLoad((1, 1, outputs), [], [MatrixLoad(inputs, inputs * outputs, precision, delayed=False)])


def cores(load):
    return pack_in_tiles(load, load_chip(None)).cores


def cores_by_layer(path, chip=None):
    graph = snn_deploy.load(path)
    network = stored_network(graph, np.zeros((1, *graph.sample_shape), np.float32))
    return [
        layer.cores
        for layer in layer_fits(manifest_of(network.circuit, network.neurons, 16), load_chip(chip))
    ]


def test_pilotnet_gets_intels_allocation(test_data):
    path = test_data / "lava-dl/pilotnet.net"
    assert cores_by_layer(path) == [13, 25, 13, 3, 3, 2, 12, 1, 1, 1]
    assert sum(cores_by_layer(path, FIXTURES / "chip_v1.toml")) == 27


def test_oxford_is_within_a_quarter_of_intels_five_cores(test_data):
    assert sum(cores_by_layer(test_data / "lava-dl/oxford.net")) == pytest.approx(5, rel=0.25)


def test_the_layers_of_intels_mnist_network():
    assert [cores(dense(*sizes)) for sizes in [(128, 784), (64, 128), (10, 64)]] == [3, 1, 1]


@pytest.mark.parametrize(
    ("load", "words"), [(dense(100, 2560, 3), 61_440), (dense(50, 100, 4), 1_300), (dense(256, 200), 16_200)]
)
def test_synapse_memory_is_what_intel_logged(load, words):
    assert pack_in_tiles(load, load_chip(None)).synapse_bits == 64 * words


def test_a_column_or_a_kernel_that_overfills_a_core_is_cut():
    # A column of 32 x 128 is one neuron too many, and half of it fits.
    assert cores(LayerLoad((32, 32, 128), [KernelLoad(27, 1)], [])) == 32 * 2
    # 4,608 rows of 65 words are 25 times too many. Then 21 channels take 3 words a row: twice again.
    assert cores(LayerLoad((4, 4, 512), [KernelLoad(4608, 1)], [])) == 50


def test_a_neuron_with_more_sources_than_words_fits_no_core():
    assert (cores(dense(3, 12_000)), cores(dense(3, 12_001))) == (2, None)


def test_a_chip_file_of_version_2_opens():
    chip = load_chip(FIXTURES / "chip_v2.toml")
    assert (chip.cores, chip.packing, chip.row_bits) == (120, "tiles", 20)
