"""Feature extraction and `predict` from JPEG files with an empty cache, beside a plain float32 timm loop."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import timm
import torch
import typer
from measuring import seconds, show
from PIL import Image
from torchvision import transforms

import neural_encoding as ne
from neural_encoding.data.images import as_images
from neural_encoding.features.cache import cached_features
from neural_encoding.hardware import choose_device, choose_dtype
from neural_encoding.nets.backbone import Backbone
from neural_encoding.nets.extraction import Extractor, Tap


def main(n_images: int = 256, backbone: str = "resnet50.tv_in1k", size: int = 256) -> None:
    os.environ["NEURAL_ENCODING_QUIET"], device = "1", choose_device()
    plain: Any = timm.create_model(backbone, pretrained=True, num_classes=0)
    plain.to(device).eval()
    steps = [transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.225] * 3)]
    prepare, data = transforms.Compose(steps), ne.simulate(n_images, 355 // 3 + 1, image_size=425)
    with TemporaryDirectory() as folder:
        os.environ["NEURAL_ENCODING_CACHE"], files = folder, [Path(folder, f"{row}.jpg") for row in range(n_images)]
        for file, image in zip(files, data.images):
            Image.fromarray(image).save(file, quality=95)
        few = ne.Dataset.from_arrays(data.images[:80], data.responses[:80], captions=data.captions[:80])
        options: dict[str, Any] = {"backbone": backbone, "image_size": size}
        atten_rf, rf_ridge = (
            ne.fit(few, "atten-rf", epochs=3, max_words=12, **options),
            ne.fit(few, "rf-ridge", **options),
        )
        net = Backbone(backbone, True, size).to(device)
        extractor = Extractor(net, [Tap(net.stages[-1])], choose_dtype("auto", device))

        @torch.no_grad()
        def loop(files: list[Path] = files) -> None:
            for start in range(0, len(files), 32):
                batch = torch.stack([prepare(Image.open(file).convert("RGB")) for file in files[start : start + 32]])
                plain.forward_features(batch.to(device)).cpu()

        loop(files[:32])
        times = {
            "plain timm loop": seconds(loop),
            "extraction into the cache": seconds(lambda: cached_features(extractor, as_images(files))),
            "predict, atten-rf": seconds(lambda: atten_rf.predict(files)),
            "predict, rf-ridge": seconds(lambda: rf_ridge.predict(files)),
        }
    rows = [{"work": name, "seconds": time, "ratio": times["plain timm loop"] / time} for name, time in times.items()]
    show(f"{n_images} images of 425 px through {backbone} at {size} px", rows)


if __name__ == "__main__":
    typer.run(main)
