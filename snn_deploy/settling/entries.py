"""Which entry is the output, where `forward` returns several: the first, unless the labels refute it."""

from collections.abc import Iterable
from contextlib import suppress

from snn_deploy.data import Samples
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice
from snn_deploy.settling.labels import AT_A_TIME, SCORES_WELL, halves_errors, is_clearly_better
from snn_deploy.settling.runnables import Runnable
from snn_deploy.settling.scores import Hits, LabelTrial

Entry = tuple[str, Runnable | None]  # its key; one without an axis of samples cannot be scored


def entry_by_labels(samples: Samples, first: Entry, others: Iterable[Entry]) -> str | None:
    """The key of another entry that fits the labels, if the first fits them no better than a guess."""
    key, usual = first
    if usual and (few := _hits(LabelTrial(usual, samples, AT_A_TIME))) and few.right.mean() > SCORES_WELL:
        return None
    trial = LabelTrial(usual, samples) if usual else None
    own = _hits(trial) if trial else None
    better: dict[str, float] = {}
    for other_key, other in others:
        hits = _hits(LabelTrial(other, samples, beside=trial)) if other else None
        if hits and _is_informative(hits) and (own is None or halves_errors(hits.right, own.right)):
            better[other_key] = hits.right.mean()
    if better and own and _is_informative(own):
        choices = [Choice("the first is the one to score and to export", {"output": key})]
        choices += [Choice(f"entry {each}, which fits better", {"output": each}) for each in better]
        raise Ambiguous("several of the entries that the model returns fit the labels", choices)
    return max(better, key=better.__getitem__, default=None)


def _hits(trial: LabelTrial) -> Hits | None:
    with suppress(DeployError):  # the labels do not fit it
        return trial.hits()
    return None


def _is_informative(hits: Hits) -> bool:
    return is_clearly_better(hits.right, hits.by_guessing)
