"""An snnTorch network that takes one step a call, and whose neurons reset by subtraction, as ONNX and NIR.

pip install snntorch
python examples/from_snntorch.py
"""

import snntorch as snn
import torch
from torch import nn

import snn_deploy

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 32),
    snn.Leaky(beta=0.9, init_hidden=True),
    nn.Linear(32, 10),
    snn.Leaky(beta=0.9, threshold=0.5, init_hidden=True, output=True),
)
x = torch.rand(100, 64)

graph = snn_deploy.capture(model, x, steps=25)  # the loop over time is not in the model
for target in ("onnx", "nir"):
    result = snn_deploy.export(graph, x, target, f"runs/snntorch.{target}")
    print(f"{result.path}: {result.verification.spike_agreement:.0%} of the spikes equal the model's")
