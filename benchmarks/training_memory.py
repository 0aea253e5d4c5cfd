"""Peak memory of an Atten-RF fit with an empty cache, for as many steps on 600 images as on 6,000."""

import os
from tempfile import TemporaryDirectory

from measuring import isolated, show

import neural_encoding as ne


def fit(folder: str, epochs: int) -> None:
    os.environ.update(NEURAL_ENCODING_CACHE=folder, NEURAL_ENCODING_QUIET="1")
    ne.fit(
        f"{folder}/data.h5",
        backbone="resnet18",
        pretrained=False,
        image_size=128,
        width=64,
        batch_size=64,
        epochs=epochs,
        patience=epochs,
    )


if __name__ == "__main__":
    rows = []
    for n_images in (600, 6000):
        with TemporaryDirectory() as folder:
            ne.simulate(n_images, image_size=256).save(f"{folder}/data.h5")
            rows.append({"images": n_images, "GB": isolated(fit, folder, 6000 // n_images)[1]})
    show("A fit with ResNet-18 (simulated)", rows)
