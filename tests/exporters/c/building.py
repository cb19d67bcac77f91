"""Compile and run networks as C."""

import shutil
import subprocess

import numpy as np
import pytest

from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.integers import integer_program
from snn_deploy.targets import Job
from snn_exporters.c import CTarget, folder
from tests.exporters import networks
from tests.support import cells
from tests.support.graphs import batch_for

STRICT = "-std=c99 -Wall -Wextra -pedantic -Werror"
SANITISED = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def catalogue():
    """By name, a maker of each construct's network."""
    blocks = networks.MAPS | {name: block for name, (block, _) in networks.BEYOND_NIR.items()}
    found = {name: lambda block=block: networks.around_shifts(block) for name, block in blocks.items()}
    found |= {name: lambda end=end: networks.stack(end, events=True) for name, end in networks.ENDS.items()}
    found |= {
        f"cell or layer {name}": lambda block=block: cells.cell_network(block, late=True)
        for name, block in (cells.CELLS | cells.LAYERS).items()
    }
    return found | {"head max": cells.with_maximum_over_time, "head softmax": cells.with_final_softmax}


def is_smooth(name):
    return name.split()[-1] in cells.ROUNDED


def job_for(graph, precision="float", batch=None):
    batch = batch_for(graph, 3) if batch is None else batch
    return Job(
        graph=graph, examples=batch, fixed=integer_program(graph, batch) if precision == "fixed" else None
    )


def write_sources(job, path, name=None):
    """The two files alone, which takes no compiler."""
    code = CTarget(name=name).code(job)
    folder.write_network(path, code, job, job.fixed.scales if job.fixed else None)
    return code


def run_in_c(job, path, batch=None):
    write_sources(job, path)
    [trace] = CTarget().run(job, path, [job.examples if batch is None else batch], record=True)
    return trace


def reference(job, batch=None):
    return SequenceEngine(job.graph).trace(job.examples if batch is None else batch, record=True)


def off_the_grid(graph, seed=0):
    """With weights that need rounding."""
    rng = np.random.default_rng(seed)
    for node in graph.nodes:
        if hasattr(node, "weight"):
            node.weight[:] += rng.normal(0, 0.05, node.weight.shape)
    return graph
