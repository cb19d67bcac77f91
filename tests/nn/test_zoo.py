import pytest
import torch

from snn_deploy.messages.errors import DeployError
from snn_deploy.nn import LIF, TemporalShift, zoo


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("resnet20", {"classes": 100}, 11_294_116),  # the three networks of TS-SNN's Table 5
        ("resnet20", {"classes": 100, "input_shape": (2, 64, 64), "steps": 10}, 11_293_540),
        ("resnet18", {"classes": 1000, "input_shape": (3, 224, 224)}, 11_689_512),
        ("sew-resnet18", {"classes": 1000, "input_shape": (3, 224, 224)}, 11_689_512),
        ("resnet34", {"classes": 1000, "input_shape": (3, 224, 224)}, 21_797_672),  # He et al.'s
        ("sew-resnet19-rte", {}, 17_222_730),  # counted on the RTE authors' own modules
        ("sew-resnet20-rte", {"classes": 200, "input_shape": (3, 64, 64)}, 13_853_960),
    ],
)
def test_parameter_counts(name, options, parameters):
    with torch.device("meta"):
        assert sum(p.numel() for p in zoo.build(name, **options).parameters()) == parameters


@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_network_trains_on_images_and_frames_of_odd_size(name):
    torch.manual_seed(0)
    model = zoo.build(name, input_shape=(2, 17, 22), classes=5, steps=3, width=1 / 16, shift="paper")
    assert model(torch.rand(4, 6, 2, 17, 22)).shape == (4, 5)
    logits = model.per_step(torch.rand(4, 2, 17, 22))
    assert logits.shape == (3, 4, 5)
    logits.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model.stem.conv.weight.grad.any()


def test_an_image_equals_the_same_frame_at_every_step():
    torch.manual_seed(0)
    model, x = zoo.build("demo", threshold=0.1).eval(), torch.rand(2, 1, 28, 28)
    torch.testing.assert_close(model(x), model(x[:, None].repeat(1, 4, 1, 1, 1)))
    assert not torch.equal(model(x)[0], model(x)[1])


@pytest.mark.parametrize(("shift", "causal"), [("none", True), ("past", True), ("paper", False)])
def test_only_the_papers_shift_reads_the_future(shift, causal):
    torch.manual_seed(0)
    model = zoo.build("demo", shift=shift, threshold=0.1).eval()
    x = torch.rand(2, 4, 1, 28, 28)
    other_ending = torch.cat([x[:, :3], 1 - x[:, 3:]], 1)
    assert torch.equal(model.per_step(x)[:3], model.per_step(other_ending)[:3]) == causal


def test_options_reach_the_layers():
    shift = {"folds": 16, "order": "0RL", "random": False, "training_only": True}
    options = {f"shift_{key}": value for key, value in shift.items()}
    model = zoo.build("resnet19", width=0.1, shift="paper", shift_alpha=0.25, surrogate="arctan", **options)
    shifts = [module for module in model.modules() if isinstance(module, TemporalShift)]
    assert len(shifts) == 8
    assert all(shift.items() <= vars(module).items() and module.alpha == 0.25 for module in shifts)
    assert {module.surrogate for module in model.modules() if isinstance(module, LIF)} == {"arctan"}


@pytest.mark.parametrize(
    ("name", "options", "width", "detached"),
    [
        ("sew-resnet19", {}, 1, True),
        ("sew-resnet19-rte", {}, 0.5, True),
        ("sew-resnet19-rte", {"surrogate_width": 2, "detach_reset": False}, 2, False),
    ],
)
def test_gradient_options_reach_every_neuron(name, options, width, detached):
    neurons = [each for each in zoo.build(name, width=0.1, **options).modules() if isinstance(each, LIF)]
    assert {(each.surrogate_width, each.detach_reset) for each in neurons} == {(width, detached)}


@pytest.mark.parametrize("name", ["resnet20", "vgg9", "spikformer"])
def test_a_shift_on_currents_stands_between_batch_norm_and_neuron(name):
    def layers(shift_on):
        model = zoo.build(name, width=1 / 16, shift="paper", shift_on=shift_on)
        called = []
        for module in model.modules():
            if not list(module.children()):
                module.register_forward_hook(lambda module, *_: called.append(type(module)))
        model(torch.rand(2, 3, 32, 32))
        return [(called[i - 1], called[i + 1]) for i, kind in enumerate(called) if kind is TemporalShift]

    on_spikes = layers("spikes")
    assert {after for _, after in on_spikes} == {torch.nn.Conv2d}
    assert layers("currents") == [(torch.nn.BatchNorm2d, LIF)] * len(on_spikes)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("resnet50", {}, "sew-resnet19"),
        ("demo", {"wdith": 2}, "wdith"),
        ("demo", {"mean": [0.1, 0.2]}, "channels"),
        ("vgg9", {"input_shape": (1, 8, 8)}, "too small"),
    ],
)
def test_bad_options(name, options, cause):
    with pytest.raises(DeployError, match=cause):
        zoo.build(name, **options)
