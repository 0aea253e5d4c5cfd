"""The fast path computes the same model as the plain equations in benchmarks/literal.py."""

import pytest
import torch
from literal import LiteralAttenRF

from neural_encoding.nets.atten_rf import AttenRFHead
from neural_encoding.nets.backbone import Backbone
from neural_encoding.nets.caption_net import CaptionNet
from neural_encoding.nets.core import Core
from neural_encoding.nets.extraction import Extractor

CAPTIONS = [[4, 19], [1, 2, 3, 5, 8, 13, 19], [19], [7, 7, 9, 19], [2, 1, 6, 19]]


def literal_name(name):
    return (
        name.replace("core.backbone.net", "backbone")
        .removeprefix("captioner.")
        .removeprefix("head.")
        .removeprefix("readout.")
    )


@pytest.mark.parametrize(("architecture", "size"), [("resnet18", 256), ("resnet50", 96)])
def test_losses_predictions_and_gradients_match(architecture, size):
    torch.manual_seed(0)
    literal = LiteralAttenRF(architecture, n_voxels=6, n_words=20, width=32).eval()
    for module in literal.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(0.3, 0.7)
            module.running_var.uniform_(0.8, 1.2)
            for values in (module.bias, module.running_mean):
                values.data.normal_(0, 0.1)
    literal.score.weight.data *= 10  # attention far from uniform
    literal.fields.data.normal_(0.5, 1)
    net = CaptionNet(core := Core(Backbone(architecture, False, size), tune=True), n_words=20, width=32).eval()
    net.head = AttenRFHead(n_voxels=6, shape=(*core.shape, core.n_channels))
    theirs = literal.state_dict()
    net.load_state_dict({name: theirs.get(literal_name(name), value) for name, value in net.state_dict().items()})

    pixels, responses = torch.rand(5, size, size, 3), torch.randn(5, 6)
    expected = literal(pixels, CAPTIONS, responses)
    with torch.no_grad():
        [trunk] = Extractor(net.core.backbone, [net.core.tap], torch.float32)(pixels)
    reading, losses = net.losses(maps := core(trunk), CAPTIONS)
    inputs = maps.unflatten(1, core.shape), reading.mean_attention(), []
    torch.testing.assert_close(net.head(*inputs), expected.pop("predictions"), atol=1e-5, rtol=1e-3)
    losses |= net.head.losses(*inputs, responses)
    torch.testing.assert_close(losses, expected, atol=0, rtol=1e-4)

    sum(losses.values()).backward()
    sum(expected.values()).backward()
    wanted = {name: parameter.grad for name, parameter in literal.named_parameters() if parameter.requires_grad}
    found = {literal_name(name): p.grad for name, p in net.named_parameters() if p.requires_grad}
    assert found.keys() == wanted.keys()
    for name, gradient in wanted.items():
        assert (found[name] - gradient).norm() < 1e-2 * gradient.norm(), name  # rounding flips the odd ReLU at 0
