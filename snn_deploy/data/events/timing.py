"""Whether the times of recordings suit their bins. A wrong unit, origin or stamp would empty most steps."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from snn_deploy.data.events.binning import Binning
from snn_deploy.data.events.recording import UNIT_RULE, Recording, Recordings
from snn_deploy.data.opening import file_errors
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.words import counted, percent

SQUEEZED = 0.01  # of the steps; a unit that is one size too small leaves a thousandth
NEARLY_ALL = 0.99  # of the events; no choice of bins is meant to drop so many
STRAY_SHARE, STRAY_GAP = 0.01, 4  # so few events, further from the others than so many times their span
FEWEST_TO_SHOW_A_SPAN = 10


@dataclass
class _BinCounts:
    """`squeezed` recordings lie in the first few steps, and `late` ones in the second half."""

    recordings: int = 0
    events: int = 0
    dropped: int = 0
    cut: int = 0
    squeezed: int = 0
    late: int = 0
    unit_known: bool = True

    def add(self, recording: Recording, binning: Binning) -> None:
        steps = binning.steps_of(recording)
        dropped = int(np.count_nonzero(steps == binning.steps))
        self.recordings += 1
        self.events += len(steps)
        self.dropped += dropped
        self.cut += bool(dropped)
        self.unit_known &= bool(binning.time_unit or recording.unit)
        has_a_span = binning.steps > 1 and len(steps) > 1 and recording.t.min() < recording.t.max()
        if has_a_span:
            self.late += bool(2 * steps.min() >= binning.steps)
            self.squeezed += bool(steps.max() < SQUEEZED * binning.steps)


def checked_times(recordings: Recordings, binning: Binning, most: int) -> list[str]:
    """Refuses times that cannot be meant so, and gives warnings of what else the bins lose.

    It reads the first `most` recordings once more, so that nothing depends on which of them are run.
    """
    census = _BinCounts()
    with file_errors():
        for recording, _ in islice(recordings.each(), most):
            _refuse_stray_stamp(recording, binning)
            census.add(recording, binning)
    name, steps = recordings.name, counted(binning.steps, "step")
    lost = census.dropped / max(census.events, 1)
    running = "If the clock was already running, give --from-first-event."
    ask_for_unit = f"{UNIT_RULE}. Give --time-unit, to correct that or to confirm it."
    if lost > (NEARLY_ALL if census.unit_known else 0.5):
        cure = "Check --time-unit, --bin and --steps." if census.unit_known else ask_for_unit
        raise DeployError(
            f"{percent(lost)} of the events of {name} come after {steps}, and would be dropped. "
            f"{cure} {running}"
        )
    warnings = []
    for count, where, cure in (
        (census.late, "have no event in the first half of their steps", running),
        (census.squeezed, f"lie wholly at the start of their {steps}", "Check --bin."),
    ):
        if 2 * count <= census.recordings or census.events < FEWEST_TO_SHOW_A_SPAN:
            continue
        if binning.width is None:  # equal bins do not depend on the unit
            raise DeployError(f"most recordings of {name} {where}. {cure} If not, give --bin.")
        if not census.unit_known:
            raise DeployError(f"most recordings of {name} {where}. {ask_for_unit} {cure}")
        warnings.append(f"Most recordings of {name} {where}. {cure}")
    if census.dropped:
        warnings.append(
            f"{100 * lost:.3g}% of the events of {name} ({census.dropped:,} of {census.events:,}, "
            f"in {census.cut:,} of {counted(census.recordings, 'recording')}) come after {steps} "
            "and were dropped; raise --steps or --bin to keep them."
        )
    return warnings


def _refuse_stray_stamp(recording: Recording, binning: Binning) -> None:
    """The last event sets the width of equal bins, and the first may set their start."""
    count, ends_count = len(recording.t), binning.width is None and binning.steps > 1
    if count < FEWEST_TO_SHOW_A_SPAN or not (ends_count or binning.from_first_event):
        return
    few = max(1, int(STRAY_SHARE * count))
    places = [0, few, count - 1 - few, count - 1]
    stored = np.partition(recording.t, places)[places]
    first, low, high, last = stored.astype(float)
    start = low if binning.from_first_event else 0
    if ends_count and last - high > STRAY_GAP * (high - start) > 0:
        stray, cure = stored[-1], "Remove it, or give --bin, which drops it"
    elif low - first > STRAY_GAP * (high - low) > 0:
        stray, cure = stored[0], "Remove it"
    else:
        return
    raise DeployError(
        f"{recording.name} has a stray time, {stray}, far from its other events, which lie from about "
        f"{stored[1]} to {stored[2]}. They would lose their steps, whatever --time-unit is. {cure}"
    )
