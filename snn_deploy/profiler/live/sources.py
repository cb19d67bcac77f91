"""The firing rates of a batch, by source: a layer of neurons, the input, a max pool or a product."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from snn_deploy.profiler.live.batch_run import Records
from snn_deploy.profiler.live.measuring import WEIGHTED
from snn_deploy.profiler.live.records import LayerSite, Measurement, Sources, by_line, mean_shares
from snn_deploy.profiler.live.timing import TimedRun


class FiringRates:
    def __init__(self, run: TimedRun) -> None:
        self._run, self._rate = run, cache(self._measured_rate)
        self._trains = defaultdict[LayerSite, Records](list)
        self._made_from: dict[LayerSite, Sources] = {}
        for call in run.calls:
            self._made_from |= call.made_from
            for record in call.trains:
                self._trains[record.site].append(record)
        self._apart = {site: each for line in run.layers for site, each in _layers_of(run, line).items()}
        self._trains.update(self._apart)

    def steady(self, each_step: Sequence[Sources]) -> Sources:
        """Those of a layer's input. The first steps may lack a source that reaches it through a delay."""
        each_step = [by_line(sources, self._apart) for sources in each_step]
        seen = {frozenset(sources) for sources in each_step}
        return mean_shares([each for each in each_step if not any(each.keys() < other for other in seen)])

    def of(self, sources: Sources) -> np.ndarray:
        """[sample]: each source counts once, in its share."""
        silent = np.zeros(1 if self._run.axis is None else self._run.samples)
        return sum((share * self._rate(site) for site, share in sources.items()), silent)

    def origins(self, sources: Sources, seen: frozenset[LayerSite] = frozenset()) -> Sources:
        """Traced back to neurons and the input. A max pool or a product stands for its inputs."""
        found = defaultdict[LayerSite, float](float)
        for site, share in by_line(sources, self._apart).items():
            derived = site in self._made_from and site not in seen
            for origin, part in (
                self.origins(self._made_from[site], seen | {site}) if derived else {site.line: 1}
            ).items():
                found[origin] += share * part
        return dict(found)

    def is_quantised(self, sources: Sources) -> bool:
        return not self._run.quantisers.isdisjoint(self.origins(sources))

    def own(self, measured: Measurement) -> np.ndarray:
        """[input, field, sample]. Where the samples were mixed, each has an equal part."""
        run = self._run
        counts = measured.under(None if run.samples == 1 else run.axis)
        return measured.any_split.sum(2, keepdims=True) / run.samples if counts is None else counts

    def chances(self, site: LayerSite) -> float:
        """A source's elements over all steps, for each of the samples that are told apart."""
        run, trains = self._run, self._trains.get(site, ())
        total = neuron_updates(run, site) if site in run.layers else sum(each.dense for each in trains)
        return total / (1 if run.axis is None else run.samples)

    def _measured_rate(self, site: LayerSite) -> np.ndarray:
        records = self._run.layers.get(site) or self._trains.get(site)
        if not records:  # spikes that were left over from other samples
            return np.zeros(1)
        spikes = sum(self.own(record.measured)[0, WEIGHTED] for record in records if record.measured)
        return np.asarray(spikes) / self.chances(site)


def _layers_of(run: TimedRun, line: LayerSite) -> dict[LayerSite, Records]:
    """The layers of neurons that share a line, as in a loop over layers. Each runs all the steps."""
    fed = defaultdict[LayerSite, Records](list)
    for record in run.layers[line]:
        fed[line._replace(fed_by=record.fed_by)].append(record)
    loops_all_but_one = run.steps > 2 and all(len(each) == run.steps - 1 for each in fed.values())
    run_all_steps = loops_all_but_one or all(len(each) % run.steps == 0 for each in fed.values())
    return fed if len(fed) > 1 and run_all_steps else {}


def neuron_updates(run: TimedRun, site: LayerSite) -> int:
    """Of a layer of neurons, for the whole batch."""
    records = run.layers[site]
    updates, missing = sum(record.dense for record in records), run.steps - len(records)
    siblings = (
        len(each)
        for other, each in run.layers.items()
        if other != site and other[:2] == (site.path, site.kind)
    )
    # Its first steps saw no data yet, unless another line of the module ran those.
    began_idle = not run.runs_layer_by_layer or any(site.path in call.idle_thresholds for call in run.calls)
    lacks_a_few_steps = 0 < missing < run.steps / 2 and missing not in siblings
    return updates * run.steps // len(records) if lacks_a_few_steps and began_idle else updates
