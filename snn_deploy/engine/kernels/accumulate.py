"""The kernel of convolutions and linear layers.

A job computes one tile of output channels at up to POSITIONS output positions: either several whole frames,
or one part of a larger frame. For each tap of the filter, a link joins an input position to the output
position that it feeds. The job takes one tap and one block of input channels at a time, so that those weights
stay in the first-level cache while all links use them.

The event-driven methods add one row of weights for each non-zero input. The dense method takes the same terms
in the same order, zeros included, so the choice of method never changes a result.
"""

from enum import Enum, auto
from typing import Any, Generic, NamedTuple

from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import LANES, Array, Code, Value, Variable
from snn_deploy.engine.kernels.masks import WORD, bits_from
from snn_deploy.engine.kernels.native import Memory, Size

BLOCK = WORD  # input channels, whose events fit in one mask
POSITIONS = 256
TOGETHER = 4  # links that share each load of weights in the dense method


class Method(Enum):
    DENSE = auto()
    EVENTS = auto()
    SPIKES = auto()  # events that are all 1, so that the masks say everything


class SynapseArguments(NamedTuple, Generic[Memory, Size]):
    """The kernel's arguments, as `PackedWeights` gives them and as the kernel sees them."""

    x: Memory
    masks: Memory
    links: Memory
    link_counts: Memory
    weights: Memory
    spans: Memory
    bias: Memory
    out: Memory
    frames: Size
    shares: Size  # into which the frames are divided
    frame_size: Size  # of the input
    positions: Size  # in a frame of the output
    features: Size  # output channels
    taps: Size
    rows: Size  # of packed weights, for one tile and tap
    streams: Size  # 1 to write `out` past the cache; it must then consist of whole, aligned tiles


class _ChannelBlock(NamedTuple):
    """The input channels of one block, for one tap."""

    links: Array  # pairs of offsets: from `start` in the input, and into the sums
    link_count: Value
    start: Value
    channels: Value
    weights: Array


def accumulate(code: Code, tile: int, method: Method, job: Value, *arguments: Any) -> None:
    layer: SynapseArguments[Array, Value] = SynapseArguments(*arguments)
    parts = (layer.positions + POSITIONS - 1) // POSITIONS
    part, share, tile_index = job % parts, job // parts % layer.shares, job // parts // layer.shares
    first_frame = share * layer.frames // layer.shares
    frames = (share + 1) * layer.frames // layer.shares - first_frame
    positions = frames * (layer.positions - part * POSITIONS).at_most(POSITIONS)

    sums = code.scratch(layer.out.element, POSITIONS * tile)
    with code.loop(0, positions) as position:
        sums[position * tile] = layer.bias.load(tile_index * tile, tile)

    low, high = layer.spans[tile_index * 2], layer.spans[tile_index * 2 + 1]
    with code.loop(0, layer.taps) as tap, code.loop(low, high, BLOCK) as channel:
        block = _ChannelBlock(
            links=layer.links + (part * layer.taps + tap) * POSITIONS * 2,
            link_count=layer.link_counts[part * layer.taps + tap] * frames,
            start=first_frame * layer.frame_size + channel,
            channels=(high - channel).at_most(BLOCK),
            weights=layer.weights + ((tile_index * layer.taps + tap) * layer.rows + channel - low) * tile,
        )
        if method is Method.DENSE:
            _add_all(code, tile, block, layer.x, sums)
        else:
            _add_events(code, tile, block, None if method is Method.SPIKES else layer.x, layer.masks, sums)

    first_position = first_frame * layer.positions + part * POSITIONS
    features = (layer.features - tile_index * tile).at_most(tile)
    with code.loop(0, positions) as position:
        target = layer.out + (first_position + position) * layer.features + tile_index * tile
        with code.when(layer.streams.equals(1)):
            target.stream(sums.load(position * tile, tile))
        with code.when(layer.streams.equals(0)):
            for at, width in code.in_lanes(features):
                target[at] = sums.load(position * tile + at, width)


def _add_events(
    code: Code, tile: int, block: _ChannelBlock, x: Array | None, masks: Array, sums: Array
) -> None:
    """Without `x`, every event is 1."""
    in_block = code.number(-1) >> (code.number(BLOCK) - block.channels)
    with code.loop(0, block.link_count) as link:
        with code.when(link < BLOCK):  # the first links each fetch a row of the next block's weights
            for lane in range(0, tile, LANES):
                block.weights.prefetch((block.channels + link) * tile + lane)
        source, target = block.start + block.links[link * 2], block.links[link * 2 + 1]
        events = Variable(bits_from(masks, source) & in_block)
        with code.when(events.value.differs(0)):
            total = Variable(sums.load(target, tile))
            with code.as_long_as(lambda: events.value.differs(0)):
                row = events.value.lowest_bit()
                weights = (block.weights + row * tile).in_a_register().load(0, tile)
                if x is None:
                    total.value += weights
                else:
                    total.value = _input(x, source + row, weights).times_plus(weights, total.value)
                events.value &= events.value - 1
            sums[target] = total.value


def _add_all(code: Code, tile: int, block: _ChannelBlock, x: Array, sums: Array) -> None:
    strip = min(tile, 4 * LANES if native.has_wide_registers() else LANES)
    with code.loop(0, block.link_count, TOGETHER) as first, code.loop(0, tile, strip) as lane:
        # At the end of the list the last link is repeated, and stores the same sums again.
        links = [block.links + (first + each).at_most(block.link_count - 1) * 2 for each in range(TOGETHER)]
        inputs = [x + block.start + link[0] for link in links]
        targets = [sums + link[1] + lane for link in links]
        totals = [Variable(target.load(0, strip)) for target in targets]
        with code.loop(0, block.channels) as row:
            weights = block.weights.load(row * tile + lane, strip)
            for values, total in zip(inputs, totals, strict=True):
                total.value = _input(values, row, weights).times_plus(weights, total.value)
        for target, total in zip(targets, totals, strict=True):
            target[0] = total.value


def _input(x: Array, at: Value, weights: Value) -> Value:
    """One element, in every lane and in the type of `weights`."""
    return x[at].to(weights.element, x.signed).spread(weights.width)
