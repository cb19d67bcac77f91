"""Samples from files, folders and Python objects, read one batch at a time."""

from snn_deploy.data.events import Events
from snn_deploy.data.labels import check_labels
from snn_deploy.data.opening import open_samples
from snn_deploy.data.samples import Batch, Samples

__all__ = ["Batch", "Events", "Samples", "check_labels", "open_samples"]
