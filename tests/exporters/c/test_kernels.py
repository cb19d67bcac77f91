"""Every layout of weights, on every kind of input, gives the integer engine's bits on every core."""

from functools import cache
from importlib.resources import files
from math import prod
from string import Template

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.messages.diagnostics import collecting
from snn_exporters.c import CTarget, costs
from snn_exporters.c.costs import InputKind, WeightLayout
from tests.exporters import networks
from tests.exporters.c.boards import boards, printed_on
from tests.exporters.c.building import job_for, reference, run_in_c, write_sources
from tests.support.graphs import Builder, batch_for

PROGRAM = Template(r"""
#include "snn.h"
void board_print(const char *text);

static const snn_input samples[][SNN_SAMPLE_SIZE] = {$samples};
static snn_state state;
static snn_output output[SNN_OUTPUT_SIZE];

static void print_output(void)
{
    for (int i = 0; i < SNN_OUTPUT_SIZE; i++) {
        char digits[10] = "        \n";
        for (int k = 0; k < 8; k++) digits[k] = "0123456789abcdef"[(uint32_t)output[i] >> (28 - 4 * k) & 15];
        board_print(digits);
    }
}

int main(void)
{
    for (unsigned n = 0; n < sizeof samples / sizeof *samples; n++) {
        snn_run(&state, samples[n], output);
        print_output();
    }
#ifdef SNN_MAX_EVENTS
    snn_reset(&state);
    for (int step = 0; step < SNN_STEPS; step++) {
        static snn_index active[4 * SNN_STEP_INPUT_SIZE];
        int count = 0;
        for (int repeat = 0; repeat < 4; repeat++) {
            for (int i = SNN_STEP_INPUT_SIZE - 1; i >= 0; i--) {
                if (samples[0][step * SNN_STEP_INPUT_SIZE + i] > repeat) active[count++] = (snn_index)i;
            }
        }
        snn_step_events(&state, active, count, 0);
    }
    snn_readout(&state, output);
    print_output();
#endif
    return 0;
}
""")


def on_a_grid(net, layer, bits=8, zeros=None):
    """Gives `layer` weights that use all of so many bits. `zeros` are in "blocks", or lie "singly"."""
    most, shape = 2 ** (bits - 1), layer.weight.shape
    levels = net.rng.integers(-most, most, shape)
    if zeros == "blocks":
        kept = net.rng.random((shape[0] // costs.BLOCK + 1, *shape[1:])) < 0.2
        levels *= kept.repeat(costs.BLOCK, 0)[: shape[0]]
    elif zeros:
        levels *= net.rng.random(shape) < 0.04
    levels.reshape(len(levels), -1)[:, :2] = [-most, 1][: prod(shape[1:])]
    layer.weight[:] = levels / most
    return layer


def layers_on(net, x):
    """`x` is 12 x 6 x 6. The widths leave every kind of rest after whole blocks."""
    flat = net.flatten(x)
    linear = [(32, 8), (23, 8), (10, 8), (9, 8), (16, 6), (21, 4), (18, 2)]
    linear += [(50, 8, "blocks"), (48, 4, "blocks"), (45, 8, "singly")]
    tiny = networks.gather(net, [x], lambda values: values[:2, :3, :3])
    return [
        *(on_a_grid(net, net.linear(flat, width), *weights) for width, *weights in linear),
        on_a_grid(net, net.conv(x, 18, stride=2)),
        on_a_grid(net, net.conv(x, 4, stride=2, padding=2, dilation=2, groups=2), 4),
        on_a_grid(net, net.conv(x, 34, stride=3, padding=0), 8, "blocks"),
        on_a_grid(net, net.conv(x, 12, groups=12)),
        on_a_grid(net, net.conv(x, 24, stride=2, groups=12)),
        on_a_grid(net, net.conv(tiny, 16, padding=0))
        if net.input.static
        else net.conv(x, 1, kernel=1, padding=0),
    ]


@cache
def network_on(inputs):
    events = inputs is InputKind.VALUES
    net = Builder((12, 12, 12) if inputs is InputKind.COUNTS else (12, 6, 6), steps=2, events=events)
    x = net.input if events or inputs is InputKind.ANALOG else net.neuron(net.input, threshold=0.7)
    layers = layers_on(net, net.pool(x) if inputs is InputKind.COUNTS else x)
    joined = networks.gather(net, layers, lambda *parts: np.concatenate([part.ravel() for part in parts]))
    graph = net.graph(joined)
    batch = batch_for(graph, 3)
    return job_for(graph, "fixed", batch * net.rng.integers(1, 4, batch.shape, np.int8) if events else batch)


@pytest.mark.parametrize("board", boards("cortex-m4"))
@pytest.mark.parametrize("inputs", list(InputKind))
def test_the_same_bits_on_each_core_and_at_the_extremes_of_the_input(inputs, board, tmp_path):
    job = network_on(inputs)
    usual, signs = job.examples[0], np.random.default_rng(0).choice([-1, 1], job.examples[0].shape)
    batch = np.stack([usual, 0 * usual, 1e9 + usual, -1e9 + usual, 1e9 * signs]).astype(np.float32)
    with collecting():
        encoded, expected = job.fixed.encode(batch), job.fixed.integers(batch)[0].reshape(len(batch), -1)
    assert len(np.unique(expected[0])) > 100
    code = write_sources(job, tmp_path)
    rows = ",\n".join(f"{{{', '.join(map(str, sample.ravel()))}}}" for sample in encoded)
    printed = printed_on(board, tmp_path, PROGRAM.substitute(samples=rows))
    found = np.uint32([int(word, 16) for word in printed.split()]).view(np.int32)
    from_a_list = expected[:1] if code.reads_event_lists else expected[:0]
    np.testing.assert_array_equal(found, np.concatenate([expected, from_a_list]).ravel())


def test_those_networks_reach_every_layout_and_kernel():
    codes = [CTarget().code(network_on(inputs)) for inputs in InputKind]
    weights = [each for code in codes for each in code.weights.values()]
    assert {each.layout for each in weights} == set(WeightLayout)
    assert {each.inputs for each in weights} == set(InputKind)
    assert {each.bits for each in weights if each.is_packed} == set(costs.PACKED_BITS)
    assert [code.reads_event_lists for code in codes] == [inputs is InputKind.VALUES for inputs in InputKind]
    templates = {
        path.name.split(".")[0] for path in (files("snn_exporters.c") / "templates/kernels").iterdir()
    }
    assert {kernel.template for code in codes for kernel in code.kernels} >= templates - {
        "common",
        "saturate",
    }


@pytest.mark.slow
@pytest.mark.usefixtures("strict_compiler")
@pytest.mark.parametrize("inputs", [InputKind.SPIKES, InputKind.VALUES])
def test_the_same_layers_in_float(inputs, tmp_path):
    job = job_for(network_on(inputs).graph)
    networks.assert_same(run_in_c(job, tmp_path), reference(job))


@pytest.mark.parametrize("board", boards("host portable sanitised"))
def test_long_lists_of_the_largest_weights_carry_nothing_into_a_neighbour(board, tmp_path):
    net = Builder((700,), steps=1)
    layer = net.linear(net.neuron(net.input, threshold=0), 18)
    layer.weight[:], layer.bias[:] = np.resize([127, -127, 127], 18)[:, None] / 128, 0
    layer.weight[:, 0] = 1 / 128
    job = job_for(net.graph(layer), "fixed", np.ones((1, 700), np.float32))
    write_sources(job, tmp_path)
    printed = printed_on(board, tmp_path, PROGRAM.substitute(samples=f"{{{'1000, ' * 700}}}"))
    found = np.uint32([int(word, 16) for word in printed.split()]).view(np.int32) / job.fixed.scales.output
    np.testing.assert_allclose(found, layer.weight.sum(1), rtol=1e-6)


@pytest.mark.parametrize(
    ("bits", "zeros", "layout", "most_bytes"),
    [
        (8, None, WeightLayout.ROWS, 128 * 128),
        (4, None, WeightLayout.ROWS, 128 * 64),
        (2, None, WeightLayout.ROWS, 128 * 32),
        (8, "blocks", WeightLayout.BLOCKS, 128 * 40),
        (8, "singly", WeightLayout.SINGLE, 128 * 20),
    ],
)
def test_savings_reach_the_tables_as_the_cost_model_says(bits, zeros, layout, most_bytes):
    net = Builder((128,))
    layer = on_a_grid(net, net.linear(net.neuron(net.input, threshold=0.5), 128), bits, zeros)
    code = CTarget().code(job_for(net.graph(layer), "fixed"))
    [integers] = (node.weight for node in code.program.nodes if isinstance(node, ir.Linear))
    [function] = (each for each in code.functions if "weights" in each.summary)
    cost, size = (
        costs.cheapest(integers, InputKind.SPIKES),
        sum(table.nbytes for table in function.tables.values()),
    )
    assert cost.layout is layout and size <= most_bytes
    assert cost.flash_bytes == pytest.approx(size, rel=0.06)
