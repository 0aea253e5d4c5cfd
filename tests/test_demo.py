"""The demo, which is also the check that Atten-RF recovers what the simulator plants."""

import numpy as np
import pytest
import torch
from PIL import Image

import neural_encoding as ne
from neural_encoding.nets.grid import describe_fields


@pytest.mark.slow
def test_demo_recovers_captions_and_receptive_fields(cli, tmp_path):
    assert "(simulated data)" in cli("demo", "--out", tmp_path)
    assert all(Image.open(tmp_path / name).width > 500 for name in ("attention.png", "receptive_fields.png"))
    assert "simulated" in (tmp_path / "index.html").read_text()
    data, model = ne.load_dataset(tmp_path / "data.h5"), ne.load_model(tmp_path / "run")
    assert model.run.scores.pcc.mean() > 0.7

    captions = zip(model.caption(data.images[data.test]), (data.captions[row][0] for row in data.test))
    assert np.mean([set(own.split(" and ")) == set(true.split(" and ")) for own, true in captions]) > 0.75

    found = describe_fields(torch.from_numpy(model.receptive_fields()))[:, :2].numpy()
    assert np.median(np.linalg.norm(found - data.voxels[["true_x", "true_y"]], axis=1)) < 1 / 14
