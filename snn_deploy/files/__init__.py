"""Writing outputs so that neither a failure nor a slip in a name harms what was there."""

from snn_deploy.files.reads import note_read
from snn_deploy.files.writing import atomic_output, check_output, write_text

__all__ = ["atomic_output", "check_output", "note_read", "write_text"]
