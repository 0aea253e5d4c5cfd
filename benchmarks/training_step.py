"""One Atten-RF training step at the paper's size, beside literal.py.

ResNet-101 with layer4 tuned, 256 px, batch 128, 355 voxels, 9,000 words, captions of 8 to 16 words. Weights are
random, which does not change the arithmetic. Both sides use every core, or the same card.
"""

import os
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import typer
from literal import LiteralAttenRF, literal_step
from measuring import isolated, seconds, show

from neural_encoding.data.images import as_images
from neural_encoding.features.cache import cached_features
from neural_encoding.hardware import choose_device
from neural_encoding.memory import reusing_memory
from neural_encoding.nets.atten_rf import AttenRFHead
from neural_encoding.nets.backbone import Backbone
from neural_encoding.nets.caption_net import CaptionNet
from neural_encoding.nets.core import Core
from neural_encoding.nets.extraction import Extractor
from neural_encoding.solvers.training import Stepper

BATCH, VOXELS, WORDS, SIZE = 128, 355, 9000, 256


def batch(n_voxels: int) -> tuple[Any, list[list[int]], torch.Tensor]:
    rng = np.random.default_rng(0)
    captions = [[*rng.integers(1, WORDS - 3, rng.integers(8, 17)).tolist(), WORDS - 1] for _ in range(BATCH)]
    pixels = rng.integers(256, size=(BATCH, SIZE, SIZE, 3), dtype=np.uint8)
    return pixels, captions, torch.randn(BATCH, n_voxels, device=choose_device())


def awaken(net: torch.nn.Module) -> None:
    """timm starts each residual branch at zero, which no pretrained network has."""
    for name, parameter in net.named_parameters():
        if name.endswith("bn3.weight"):
            parameter.data.fill_(0.2)


def time_literal() -> float:
    pixels, captions, responses = batch(VOXELS)
    model = LiteralAttenRF("resnet101", VOXELS, WORDS).to(choose_device())
    awaken(model)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def step(n: int = BATCH) -> float:
        literal_step(
            model, optimizer, torch.from_numpy(pixels[:n]).to(responses.device) / 255, captions[:n], responses[:n]
        )
        return model.bias[0].item()  # waits for a card to finish

    step(BATCH if responses.is_cuda else 2)
    return seconds(step, 5 if responses.is_cuda else 1)


def time_ours(precision: str, n_voxels: int, captioned: bool) -> tuple[float, float]:
    """Seconds for a step, and for putting one batch of images into an empty cache."""
    pixels, captions, responses = batch(n_voxels)
    net = CaptionNet(Core(Backbone("resnet101", False, SIZE), tune=True), WORDS, max_words=12)
    net.head = head = AttenRFHead(n_voxels, (*net.core.shape, net.core.n_channels))
    awaken(net.to(choose_device()))
    stepper = Stepper([{"params": [p for p in net.parameters() if p.requires_grad], "lr": 1e-4}])
    with TemporaryDirectory() as os.environ["NEURAL_ENCODING_CACHE"]:
        extractor, features = Extractor(net.core.backbone, [net.core.tap], getattr(torch, precision)), []
        filling = seconds(lambda: features.extend(cached_features(extractor, as_images(pixels))))

        def step() -> float:
            maps = net.core(features[0][np.arange(BATCH)])
            reading, losses = net.losses(maps, captions if captioned else [None] * BATCH)
            stepper(losses | head.losses(maps.unflatten(1, net.core.shape), reading.mean_attention(), [], responses))
            head.readout.keep_alive()
            return head.readout.bias[0].item()

        with reusing_memory():  # as in the training loop
            step()
            return seconds(step, 5), filling


def main() -> None:
    literal, literal_memory = isolated(time_literal)
    rows = [
        {
            "step": "literal.py, float32",
            "seconds": literal,
            "ratio": 1.0,
            "GB": literal_memory,
            "filling the cache, s": "-",
        }
    ]
    for label, precision, n_rois, captioned in [
        ("bfloat16", "bfloat16", 1, True),
        ("float32", "float32", 1, True),
        ("bfloat16, uncaptioned images", "bfloat16", 1, False),
        ("bfloat16, seven ROIs at once, against seven literal steps", "bfloat16", 7, True),
    ]:
        (ours, filling), memory = isolated(time_ours, precision, n_rois * VOXELS, captioned)
        rows.append(dict(zip(rows[0], [label, ours, n_rois * literal / ours, memory, filling])))
    show(f"A step of {BATCH} images on {choose_device()}, {torch.get_num_threads()} threads", rows)


if __name__ == "__main__":
    typer.run(main)
