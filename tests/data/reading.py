import numpy as np
import pytest

from snn_deploy import Ambiguous
from snn_deploy.data import open_samples


def read(source, **options):
    """The stored values, and the labels: their names, if they have any."""
    samples = open_samples(source, **options)
    batches = list(samples.batches(4, temporal=bool(samples.sample_shape)))
    x = np.concatenate([batch.x for batch in batches])
    if batches[0].y is None:
        return x, None
    y = np.concatenate([batch.y for batch in batches])
    return x, (np.array(samples.class_names.names)[y] if samples.class_names else y).tolist()


def holds(source, x, y=None, **options):
    found, labels = read(source, **options)
    np.testing.assert_array_equal(found, np.asarray(x, np.float32), strict=True)
    assert labels == (None if y is None else np.asarray(y).tolist())


def choices(source, match=None, opener=open_samples, **options):
    """What each answer to the question would be given as."""
    with pytest.raises(Ambiguous, match=match) as asked:
        opener(source, **options)
    return [next(iter(choice.keywords.values())) for choice in asked.value.choices]
