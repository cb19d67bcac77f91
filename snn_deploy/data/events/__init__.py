"""Event recordings, read one at a time and counted into frames."""

from snn_deploy.data.events.samples import Events

__all__ = ["Events"]
