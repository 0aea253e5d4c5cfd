"""Rules that hold for every model in the table of names."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY

import neural_encoding as ne
from neural_encoding.models.registry import MODELS, model_type

QUICK = {"gabor-fwrf": {"frequencies": 3, "top_frequency": 8}, "cnn-romp": {"layers": "layer1.1,layer4.1"}}


def fit_tiny(data, name):
    known = model_type(name).settings_type.model_fields
    return ne.fit(data, name, **{key: value for key, value in TINY.items() if key in known} | QUICK.get(name, {}))


@pytest.fixture(scope="module")
def data():
    """Raw units, a voxel in two ROIs, a constant voxel, one with gaps and one never measured."""
    simulated = ne.simulate(70, 2, image_size=48)
    responses = simulated.responses[:, [0, 1, 2, 3, 4, 5, 0]] * 20 + 300
    responses[:, 3], responses[::3, 4], responses[:, 5] = 7, np.nan, np.nan
    voxels = pd.DataFrame({"voxel": [0, 1, 2, 3, 4, 5, 0], "roi": ["=A"] * 6 + ["B"]})
    stimuli = simulated.stimuli[["supercategory"]]
    return ne.Dataset.from_arrays(
        simulated.images, responses, voxels=voxels, stimuli=stimuli, captions=simulated.captions
    )


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in MODELS])
def model(request, data):
    return fit_tiny(data, request.param)


def test_nothing_is_learned_from_the_test_set(data, model):
    other = replace(
        data, responses=data.responses.copy(), captions=copy.copy(data.captions), stimuli=data.stimuli.copy()
    )
    other.responses[data.test] = np.random.default_rng(0).normal(0, 1e3, (len(data.test), 7))
    other.stimuli.loc[data.test, "supercategory"] = "zebra"
    for row in data.test:
        other.captions[row] = ["a zebra"]
    np.testing.assert_array_equal(fit_tiny(other, model.name).run.predictions, model.run.predictions)


def test_a_prediction_depends_on_its_image_alone(data, model):
    together = model.predict(data.images)
    alone = np.concatenate([model.predict(data.images[row]) for row in (0, 33, 69)])
    np.testing.assert_allclose(alone, together[[0, 33, 69]], atol=0.01 * 20, rtol=0)
    np.testing.assert_allclose(together[data.test], model.run.predictions, atol=0.01 * 20, rtol=0)


def test_a_saved_run_predicts_the_same(data, model, tmp_path):
    model.save(tmp_path)
    loaded = ne.load_model(tmp_path)
    np.testing.assert_array_equal(loaded.predict(data.images[:5]), model.predict(data.images[:5]))
    pd.testing.assert_frame_equal(loaded.run.scores, model.run.scores)
    pd.testing.assert_frame_equal(ne.evaluate(loaded, data), model.run.scores, atol=0.01)
    assert {path.suffix for path in tmp_path.glob("[!.]*")} <= {".json", ".csv", ".npy", ".safetensors"}


def test_the_mean_response_is_the_mean_of_the_responses(data, model):
    if model.name == "sentence-ridge":
        with pytest.raises(ValueError, match="no gradient"):
            model.mean_response(np.arange(2))
        return
    pixels, columns = torch.from_numpy(data.images[:3].resized(model.image_size)) / 255, np.array([1, 3, 4, 5, 6])
    with torch.no_grad():
        expected = model.respond(pixels)[:, columns].nanmean(dim=1)
        torch.testing.assert_close(model.mean_response(columns)(pixels), expected, atol=0.01, rtol=0)


def test_awkward_voxels_harm_no_others(model):
    predictions, scores = model.run.predictions, model.run.scores
    assert np.abs(predictions[:, [0, 1, 2, 4]].mean(axis=0) - 300).max() < 60  # the units of the responses
    assert (predictions[:, 3] == 7).all()
    np.testing.assert_array_equal(predictions[:, 0], predictions[:, 6])
    assert scores.r2.notna().tolist() == [True, True, True, False, True, False, True]
    overall = ne.roi_summary(scores).iloc[-1]
    assert overall.voxels == 6
    assert overall.r2 == pytest.approx(scores.r2[:6].mean())
