"""The worker: builds one network in Lava, then runs batches for the supervisor until it is ended.

It runs as a script, on any Python from 3.10 that can import Lava, and imports nothing of snn-deploy.
Requests and replies are lines of JSON; an empty reply is a sign of life.
"""

import sys
from math import ceil
from pathlib import Path
from types import ModuleType
from typing import Any

import guard


class RunningNetwork:
    def __init__(self, path: str, netx: bool, record: bool, stock: bool) -> None:
        if not stock:  # only the stock Conv model uses this, and importing it is half of the start-up
            sys.modules["scipy.signal"] = ModuleType("scipy.signal")
        import compat  # noqa: F401
        import fast
        import host
        import run
        from lava.magma.core.run_conditions import RunContinuous

        guard.watch_lava()
        loader: Any = run
        if netx:
            import netx_network  # it needs lava-dl

            loader = netx_network
        self._manifest = manifest = loader.load(Path(path))
        self._feeds = {key: host.Feed(feed["element"].shape) for key, feed in manifest["feeds"].items()}
        neurons = loader.build(manifest, {key: feed.s_out for key, feed in self._feeds.items()})
        self._ports = {}
        for key, entry in manifest["neurons"].items():
            recorded = record and entry["role"] == "neuron"
            if entry["role"] == "readout":
                self._ports[key] = host.PotentialProbe(neurons[key].v).pipe
            elif key == manifest["output"] or recorded:
                self._ports[key] = neurons[key].s_out
                self._ports[key].flag_external_pipe(host.PIPE_DEPTH)
        fixed = manifest["tag"] == "fixed_pt"
        models = host.models(fixed) | ({} if stock else fast.models(fixed)) | getattr(loader, "MODELS", {})
        if "processes" in manifest:
            models |= manifest["processes"].MODELS
        first = next(iter(self._feeds.values()))
        first.run(RunContinuous(), _configuration(manifest["tag"], models), run.SMALL_CHANNELS)

    def run(self, inputs: str, outputs: str) -> None:
        """Stream the samples back to back, then idle until the last has left and a period ends."""
        import numpy as np
        from run import frame

        manifest, samples = self._manifest, np.load(inputs)
        period, steps = manifest["period"], manifest["steps"]
        starts = {key: manifest["neurons"][key]["start"] for key in self._ports}
        kept: dict[str, Any] = {}
        for key, port in self._ports.items():
            entry = manifest["neurons"][key]
            dtype = np.float32 if "generated" in entry else float if entry["role"] == "readout" else bool
            kept[key] = np.zeros((steps, len(samples), np.prod(port.shape)), dtype)
        for step in range((len(samples) - 1 + ceil((max(starts.values()) + steps) / period)) * period):
            for key, feed in self._feeds.items():
                values = frame(manifest, manifest["feeds"][key], samples, step)
                feed.pipe.external_pipe_csp_send_port.send(values)
            for key, port in self._ports.items():
                values = port.external_pipe_csp_recv_port.recv()
                index, own_step = divmod(step - starts[key], period)
                if 0 <= index < len(samples) and own_step < steps:
                    kept[key][own_step, index] = values.T.ravel()
            guard.reply()
        np.savez(outputs, **kept)


def _configuration(tag: str, models: dict[type, type]) -> Any:
    from lava.magma.core.run_configs import Loihi2SimCfg

    class ByType(dict):
        """Lava looks up each process here before it runs the files beside its class, in search of models."""

        def __contains__(self, process: object) -> bool:
            return type(process) in models

        def __getitem__(self, process: object) -> type:
            return models[type(process)]

    return Loihi2SimCfg(select_tag=tag, exception_proc_model_map=ByType(models))


def main() -> None:
    requests = guard.requests()
    try:
        network = RunningNetwork(**next(requests))
        guard.reply(done=True)
        for request in requests:
            network.run(**request)
            guard.reply(done=True)
    except ImportError as error:
        guard.fail(
            f"{error} in {sys.executable}. Install it there, or unset SNN_DEPLOY_LAVA_PYTHON; "
            "a damaged cache can be deleted."
        )
    except BaseException as error:
        guard.fail(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
