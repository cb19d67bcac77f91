"""The state of a training run, stored so that an interrupted one continues exactly.

No random state is stored: every update seeds itself from the recipe's seed and its own number.
"""

import io
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn_deploy.data import distributed
from snn_deploy.files import atomic_output
from snn_deploy.files.torch_files import check_archive
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log

VERSION = 2  # version 1 lacks the later options, which its runs had at their defaults


def state_file_of(output: Path, resume: bool) -> Path:
    """Where the run that is to write `output` keeps its state."""
    state_file = output.with_suffix(".resume")
    if distributed.gather(state_file.exists())[0] and not resume:
        raise DeployError(f"{state_file} holds an unfinished run; add --resume, or delete it to start again")
    return state_file


class RunState:
    def __init__(
        self,
        model: nn.Module,
        optimiser: torch.optim.Optimizer,
        settings: dict[str, Any],
        defaults: dict[str, Any],
    ) -> None:
        self.model = model
        self.optimiser = optimiser
        self.losses: list[float] = []  # one for each update made
        self._settings = settings
        self._defaults = defaults

    def save(self, path: Path) -> None:
        if distributed.rank() != 0:
            return
        state = {
            "version": VERSION,
            "settings": self._settings,
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "losses": torch.tensor(self.losses, dtype=torch.float64),
        }
        # Through memory, as torch.save hides a full disk behind an error of its own.
        buffer = io.BytesIO()
        torch.save(state, buffer)
        with atomic_output(path, force=True, scratch=True) as draft:
            draft.write_bytes(buffer.getbuffer())

    def load(self, path: Path) -> None:
        """Continue from rank 0's file, so that machines need no shared disk; without one, start afresh."""
        stored = distributed.gather(path.read_bytes() if distributed.rank() == 0 and path.is_file() else None)
        if stored[0] is None:
            log.info("no run to resume in %s; starting from the beginning", path)
            return
        try:
            check_archive(io.BytesIO(stored[0]), path)
            self._restore(path, torch.load(io.BytesIO(stored[0]), map_location="cpu", weights_only=True))
        except DeployError:
            raise
        except Exception as error:
            raise DeployError(
                f"{path} is damaged or holds no training run; delete it to start again"
            ) from error
        log.info("resuming after %d updates", len(self.losses))

    def _restore(self, path: Path, state: dict[str, Any]) -> None:
        if state["version"] not in (1, VERSION):
            raise DeployError(f"{path} has version {state['version']}, not 1 or 2; upgrade snn-deploy")
        before, now = self._defaults | state["settings"], self._settings
        if changed := [f"{key} was {before.get(key)}" for key in now if before.get(key) != now[key]]:
            raise DeployError(
                f"{path} is a run with other settings ({', '.join(changed)}); "
                "repeat those, or delete it to start again"
            )
        self.model.load_state_dict(state["model"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.losses = state["losses"].tolist()
