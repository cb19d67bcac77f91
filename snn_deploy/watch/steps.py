"""The one rule for time: the steps are the run of calls, or the axis, along which state is carried."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from snn_deploy.watch.carrying import Carried, Firing, Site, WeightCall


class Carrier(Enum):
    """What shows the steps, from the firmest evidence down. A value says what the model does."""

    POTENTIALS = "carries its neurons' potentials through"
    WEIGHTS = "feeds its weights their own output through"
    AXIS = "integrates along"
    FILTER = "adds one frame after another to a state through"
    LOOP = "repeats its layers for"
    COPIES = "copies its input for"
    NOTHING = "carries no state"


@dataclass(frozen=True)
class Time:
    """`moments` number the ATen calls at which the first state that the data reaches is used, one a step.

    `slices` is the most that the model read of its data, and `rows` how many vectors or images stand behind
    its first spikes, in the whole batch. That is 0 if it does not fire.
    """

    steps: int
    carrier: Carrier
    moments: tuple[int, ...] = ()
    slices: int = 0
    rows: int = 0

    @property
    def steps_over_data(self) -> bool:
        """Whether each step reads its own slice. Step 0 may be written apart, or the last slice left."""
        return self.steps > 1 and self.slices >= max(self.steps - 1, 2)


class _Steps(NamedTuple):
    steps: int
    moments: tuple[int, ...]


def time_of(calls: Sequence[Carried]) -> Time:
    """Of the calls that one batch took. The fastest state sets the pace."""
    firings = [each for call in calls for each in call.firings]
    weight_calls = [each for call in calls for each in call.weight_calls]
    walks = [each for call in calls for each in call.walks]
    potentials = [each.potential for each in firings if each.potential and each.compares]
    rounded = [each.potential for each in firings if each.potential and each.potential.feeder]
    rows = next((each.feeder.rows for each in potentials if each.feeder), 0)
    slices = max((len(walk.offsets) for walk in walks), default=0)
    first = next((each for each in potentials if each.across), None)
    if first and first.copies < 2 and not first.behind_neurons:  # a scan reads all the frames at once
        slices = max(slices, first.across)
    layers = _by_layer(weight_calls)
    recurrent = [_chain_of(each) for each in layers if any(call.recurrent for call in each)]
    across = [_Steps(each.potential.across, ()) for each in firings if each.potential]
    loops = [_chain_of(each) for each in layers if potentials or len(each) <= slices]
    loops += [_Steps(count, ()) for count in _stateless_firings(firings)]
    # The gates of an LSTM are slices too, but they are overwritten, and so are no walk over the data.
    filters = list(_neurons([each for call in calls for each in call.frame_reads])) if slices > 1 else []
    # A cell may compare several times in a step, and use its weights twice. More uses are further steps.
    uses = Counter(call.weights for call in weight_calls if call.behind_neurons)
    unrolled = slices < 2 and all(len(each) == 1 for each in layers)
    lengths = {count for count in uses.values() if count > 2} if unrolled else {slices}
    for carrier, chains in (
        (Carrier.POTENTIALS, [*_neurons(firings), *_written_out(firings, lengths)]),
        (Carrier.WEIGHTS, recurrent),
        (Carrier.AXIS, across),
        (Carrier.FILTER, filters),
        (Carrier.LOOP, loops),
        (Carrier.COPIES, [_Steps(each.copies, ()) for each in potentials or rounded]),
    ):
        if chains := [chain for chain in chains if chain.steps > 1]:
            steps = max(chain.steps for chain in chains)
            # A loop of T - 1 leaves the last frame unread, or follows a step 0 of its own.
            if any(walk.length == steps + 1 and len(walk.offsets) >= steps for walk in walks):
                steps += 1
            moments = min((chain.moments for chain in chains if len(chain.moments) > 1), default=())
            return Time(steps, carrier, moments, slices, rows)
    return Time(1, Carrier.NOTHING, (), slices, rows)


def _by_layer(calls: list[WeightCall]) -> list[list[WeightCall]]:
    layers = defaultdict[Hashable, list[WeightCall]](list)
    for call in calls:
        layers[call.site, call.weights].append(call)
    return list(layers.values())


def _chain_of(calls: list[WeightCall]) -> _Steps:
    return _Steps(len(calls), tuple(call.order for call in calls if call.of_data))


def _stateless_firings(firings: list[Firing]) -> Iterator[int]:
    """How many potentials each threshold looked at behind the same weights."""
    versions = defaultdict[Hashable, set[object]](set)
    for firing in firings:
        if (potential := firing.potential) and firing.compares:
            versions[firing.site, potential.feeder and potential.feeder.weights].add(potential.version)
    return map(len, versions.values())


def _neurons(firings: list[Firing]) -> Iterator[_Steps]:
    """A layer of neurons is one threshold on one strand, so a line of code may serve several."""
    strands = defaultdict[Hashable, dict[Site, dict[object, Firing]]](lambda: defaultdict(dict))
    at_rest = defaultdict[Site, list[Firing]](list)
    for firing in firings:
        if (potential := firing.potential) and potential.strand:
            # Several levels that are compared with one potential are one step.
            strands[potential.strand.root][firing.site].setdefault(potential.version, firing)
        else:
            at_rest[firing.site].append(firing)
    for sites in strands.values():
        for site, versions in sites.items():
            alone = [
                firing
                for other, its in sites.items()
                if len(its) == 1 < len(versions) and other.modules == site.modules
                for version, firing in its.items()
                if version not in versions
            ]
            for steps in _layers_on_one_strand(list(versions.values())):
                # Step 0 may look at the initial state, or be written apart.
                before = [each for each in (*at_rest[site], *alone) if _precedes(each, steps[0])]
                moments = (each.order for each in steps if each.potential and each.potential.of_data)
                yield _Steps(len(steps) + bool(before), tuple(moments))


def _written_out(firings: list[Firing], lengths: set[int]) -> Iterator[_Steps]:
    """No line looks at a potential twice where torch.fx has unrolled a loop, or step 0 of two is apart."""
    layers = defaultdict[Hashable, dict[object, int]](dict)
    for firing in firings:
        if (potential := firing.potential) and potential.strand and potential.of_data and firing.compares:
            key = potential.strand.root, firing.site.modules, potential.feeder and potential.feeder.weights
            layers[key].setdefault(potential.version, firing.order)
    return (_Steps(len(each), tuple(each.values())) for each in layers.values() if len(each) in lengths)


def _precedes(earlier: Firing, first: Firing) -> bool:
    shape = earlier.shape
    broadcasts = all(n in (1, m) for n, m in zip(shape[::-1], first.shape[::-1], strict=False))
    return earlier.order < first.order and len(shape) <= len(first.shape) and broadcasts


def _layers_on_one_strand(firings: list[Firing]) -> list[list[Firing]]:
    """Shortcuts join the potentials of several layers. Each layer then has weights of its own, on spikes."""
    feeders = [each.potential.feeder if each.potential else None for each in firings]
    keys = [feeder and feeder.weights for feeder in feeders]
    counts = Counter(keys)
    takes_turns = len(counts) > 1 and len(set(counts.values())) == 1
    on_spikes = feeders[-1] is not None and feeders[-1].behind_neurons
    if not (takes_turns and on_spikes) or len(firings) == 2:
        return [firings]
    return [[each for each, its in zip(firings, keys, strict=True) if its == key] for key in counts]
