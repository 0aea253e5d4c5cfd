"""A voxel's predictions are the same alone and among many others, though its weights are stored another way."""

import numpy as np
import pytest
import torch

import neural_encoding as ne

N_IMAGES, RNG = 60, np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(N_IMAGES, 16, 16, 3), dtype=np.uint8)
PROJECTION = torch.from_numpy(RNG.normal(size=(12, 100))).float()


class Patches(ne.ImageSpace):
    def forward(self, pixels):
        return (
            (torch.nn.functional.pixel_unshuffle(pixels.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1) - 0.5)
            .matmul(PROJECTION.to(pixels))
            .relu()
        )


def fit(responses, readout):
    data = ne.Dataset.from_arrays(IMAGES, responses, split=["train"] * 50 + ["test"] * 10)
    return ne.Model(Patches(image_size=16), readout).fit(data)


@pytest.mark.parametrize(
    "readout", [ne.LayerRidge(), ne.Banded(), ne.FieldRidge(), ne.FieldRidge(max_features=20)], ids=repr
)
def test_many_voxels_change_no_prediction(readout, tmp_path):
    rng = np.random.default_rng(1)
    few = IMAGES[:, :6, :6].mean(axis=(1, 2)) @ rng.normal(size=(3, 5)) + rng.normal(size=(N_IMAGES, 5))
    few[:20, 3], few[7, 4] = np.nan, np.nan
    alone, among = fit(few, readout), fit(np.tile(few, 1000), readout)
    tolerance = 1e-3 * np.nanstd(few, axis=0).min()
    np.testing.assert_allclose(among.run.predictions[:, -5:], alone.run.predictions, atol=tolerance)

    among.save(tmp_path)
    assert (tmp_path / "weights.safetensors").stat().st_size < 4e6  # laid out, the weights would take 128 MB
    loaded, pixels = ne.load_model(tmp_path), torch.from_numpy(IMAGES[50:]) / 255
    np.testing.assert_allclose(loaded.predict(IMAGES[50:])[:, :5], alone.run.predictions, atol=tolerance)
    mean = loaded.mean_response(np.arange(5))(pixels.requires_grad_())
    np.testing.assert_allclose(mean.detach().cpu(), alone.run.predictions.mean(axis=1), atol=tolerance)
    assert torch.autograd.grad(loaded.respond(pixels)[:, 0].sum(), pixels)[0].any()
    if isinstance(readout, ne.FieldRidge):
        np.testing.assert_allclose(loaded.receptive_fields()[:5], alone.receptive_fields(), rtol=0.01, atol=1e-5)
