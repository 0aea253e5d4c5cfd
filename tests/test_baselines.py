"""The Gaussian and flexible field baselines: a plain oracle, planted fields, the search and the paper's presets."""

import numpy as np
import pytest
import torch
from gaussian_fields import plain_search
from hypothesis import given
from hypothesis import strategies as st

import neural_encoding as ne
from neural_encoding.metrics import pcc
from neural_encoding.models.recipes import MODELS
from neural_encoding.models.registry import create_model
from neural_encoding.models.run_folder import RunFolder
from neural_encoding.nets import backbone
from neural_encoding.nets.gaussian_pooling import GaussianReadout, candidate_fields, pool_each
from neural_encoding.nets.grid import describe_fields
from neural_encoding.solvers.field_search import search_fields

SETTINGS = {
    "gabor-fwrf": {"image_size": 64, "frequencies": 2, "top_frequency": 6},
    "alexnet-gpf": {"image_size": 96, "penalties": "1e4", "shortlist": 3},
    "gnet-fpf": {"image_size": 96, "epochs": 3},
    "alexnet-fpf": {"image_size": 96, "epochs": 3},
    "resnet-fpf": {"image_size": 160, "backbone": "test_resnet", "epochs": 4},
}


@given(st.integers(0, 2**32), st.sampled_from([(40, 3), (40, 50), (300, 160)]), st.sampled_from([0.1, 30]))
def test_the_search_equals_a_plain_loop(seed, size, weakest):
    (n_images, n_channels), generator = size, torch.Generator().manual_seed(seed)
    maps = [torch.randn(n_images, side, side, n_channels, generator=generator) + 1 for side in (2, 5)]
    fields, penalties = candidate_fields()[torch.randperm(875, generator=generator)[:3]], [weakest, 300, 1e4]
    responses = maps[1][:, 2, :, 0] + torch.randn(n_images, 5, generator=generator)
    learning, validation = responses[:-20], responses[-20:]
    fit = search_fields(
        pool_each(lambda: zip(*(m.split(32) for m in maps)), n_images, fields), learning, validation, penalties
    )
    plain_maps = [layer.permute(0, 3, 1, 2).double() for layer in maps]
    best, expected = plain_search(plain_maps, fields, learning.double(), validation.double(), penalties)
    assert torch.equal(fit.field, best)
    predictions = GaussianReadout(fields, fit.field, fit.weight, fit.bias)([layer[-20:] for layer in maps])
    torch.testing.assert_close(predictions, expected.float(), atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def planted():
    return ne.simulate(200, 10, rois={"V1": "position"}, noise=0.2, image_size=64)


def test_shortlisted_voxels_get_the_fits_of_their_own_fields():
    """Whatever the others try, with gaps or without, and whether solved for voxels or for validation images."""
    generator = torch.Generator().manual_seed(0)
    pooled = torch.randn(6, 110, 8, generator=generator)
    responses = pooled.sum(dim=(0, 2))[:, None] + 3 * torch.randn(110, 40, generator=generator)
    responses[3:100:30, ::2] = torch.nan
    lists = torch.rand(40, 6, generator=generator).argsort(dim=1)[:, :2].sort(dim=1).values
    fit = search_fields(pooled, responses[:100], responses[100:], [1, 100], shortlists=lists)
    for voxel, own in enumerate(lists):
        alone = search_fields(pooled[own], responses[:100, [voxel]], responses[100:, [voxel]], [1, 100])
        assert own[alone.field] == fit.field[voxel]
        torch.testing.assert_close(alone.weight[0], fit.weight[voxel], atol=1e-3, rtol=0)


def test_flexible_fields_are_rarely_lost(planted):
    """From random readout weights, most seeds lose a voxel. From zero, one of these 60 still finds a wrong place."""
    settings = SETTINGS["resnet-fpf"] | {"pretrained": False, "tune": True}
    fits = [ne.fit(planted, "resnet-fpf", seed=seed, **settings) for seed in range(6)]
    assert sum((fit.run.scores.pcc < 0.6).sum() for fit in fits) <= 2


@pytest.mark.parametrize("name", SETTINGS)
def test_planted_fields_come_back_and_responses_have_slopes(planted, name):
    model = ne.fit(planted, name, pretrained=False, **SETTINGS[name])
    found = describe_fields(torch.from_numpy(model.receptive_fields()))[:, :2].numpy()
    truth = planted.voxels[["true_x", "true_y"]].to_numpy()
    assert pcc(truth, found).min() > 0.9  # not distances: a strided map's cells lie up to half a cell off

    pixels = (torch.from_numpy(planted.images[:2].resized(model.frame)) / 255).requires_grad_()
    responses = model.respond(pixels)
    np.testing.assert_allclose(responses.detach(), model.predict(planted.images[:2]), atol=0.05)
    [slopes] = torch.autograd.grad(responses[0, 0], pixels)
    assert slopes.isfinite().all() and slopes[0].any() and not slopes[1].any()


def test_an_interrupted_grid_search_ends_like_an_unbroken_one(small, tmp_path, monkeypatch):
    settings = {"image_size": 32, "epochs": 2, "search": True, "batch_sizes": "32", "penalties": "0.1"}
    settings["learning_rates"] = "0.001,0.3,0.2"
    unbroken, keep, kept = ne.fit(small, "gnet-fpf", **settings), RunFolder.keep, []

    def keep_and_stop(folder, snapshot):
        keep(folder, snapshot)
        kept.append(len(snapshot.history))
        if len(kept) in (1, 3):
            raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "keep", keep_and_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            ne.fit(small, "gnet-fpf", out=tmp_path, **settings)
    resumed = ne.fit(small, "gnet-fpf", out=tmp_path, **settings)
    assert kept == [1, 2, 3, 4, 5, 6]
    assert ne.load_model(tmp_path).facts == unbroken.facts
    assert resumed.facts["chosen"] == {"learning_rate": 0.001, "batch_size": 32, "penalty": 0.1}
    assert resumed.run.history.val_loss.min() == min(trial["val_loss"] for trial in resumed.facts["trials"])
    np.testing.assert_array_equal(resumed.run.predictions, unbroken.run.predictions)


def test_gnet_can_start_from_alexnet(small, monkeypatch):
    alexnet = backbone._create("alexnet", False)
    monkeypatch.setattr(backbone, "_create", lambda name, pretrained: alexnet if pretrained else None)
    model = ne.fit(small, "gnet-fpf", pretrained=True, image_size=32, epochs=1, learning_rate=1e-12)
    torch.testing.assert_close(model.spaces.by_name["features"].net.stem[3].weight, alexnet.features[3].weight)


def test_settings():
    paper = {name: create_model(name, {"preset": "paper"}).settings for name in SETTINGS}
    _, alexnet = MODELS["alexnet-fpf"].assemble(MODELS["alexnet-fpf"].parse({"preset": "paper"}, "it"))
    assert [settings.image_size for settings in paper.values()] == [227, 227, 227, 227, 256]
    assert alexnet.choices(9000) == [{"learning_rate": 1e-3, "batch_size": 64, "penalty": 0.1}]
    assert [name for name in paper if hasattr(paper[name], "backbone")] == ["resnet-fpf"]
    with pytest.raises(ValueError, match="without search=true"):
        create_model("gnet-fpf", {"penalties": "1,2"})
