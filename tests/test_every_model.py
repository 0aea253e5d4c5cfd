"""Rules that hold for every named model, and for every pair of a feature space and a readout that is allowed."""

import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import TINY
from torch import nn

import neural_encoding as ne
from neural_encoding.features import cache
from neural_encoding.models.recipes import MODELS
from neural_encoding.readouts import gaussian

N_IMAGES, RNG = 70, np.random.default_rng(0)
NETWORK = {"backbone": "test_resnet", "pretrained": False, "image_size": 64}
CAPTIONER = NETWORK | {"width": 8, "grid": 3, "max_words": 4, "epochs": 1}
with torch.random.fork_rng([]):
    torch.manual_seed(0)
    MODULE = nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.ReLU())


class Dots(ne.ImageSpace):
    def forward(self, pixels):
        return pixels[:, 4::8, 4::8]


class LeastSquares(ne.Regression):
    def regress(self, x, y):
        return torch.linalg.solve(x.T @ x + 100 * torch.eye(x.shape[1]).to(x), x.T @ y)


SPACES = {
    "timm": ne.Network(**NETWORK, layers="layer2,layer3"),
    "tuned": ne.Network(**NETWORK, layers="last", tune=True),
    "module": ne.Network(MODULE, image_size=32),
    "gabor": ne.Gabor(frequencies=2, top_frequency=5, cells=4, image_size=32),
    "gnet": ne.GNet(image_size=48),
    "attended": ne.AttendedMaps(**CAPTIONER),
    "own": Dots(image_size=32),
    "maps": RNG.normal(size=(N_IMAGES, 3, 4, 2)),
    "vectors": RNG.normal(size=(N_IMAGES, 5)),
    "trials": ne.Trials("pupil"),
    "states": ne.CaptionStates(**CAPTIONER, beam_width=2),
    "sentences": ne.Sentences(**CAPTIONER, beam_width=1),
}
READOUTS = {
    "ridge": ne.LayerRidge(reduce="pca", max_features=4),
    "banded": ne.Banded(reduce="random", max_features=20),
    "field-ridge": ne.FieldRidge(grid=2),
    "romp": ne.Sparse(),
    "own": LeastSquares(reduce="mean"),
    "mix": ne.Mix({"it": ne.LayerRidge()}),
    "gaussian": ne.GaussianFields(penalties=[100]),
    "flexible": ne.FlexibleFields(epochs=1),
    "atten-rf": ne.AttenRF(epochs=1),
}
QUICK = {"atten-rf": {"tune": False, "earlier_layers": "stages.1"}, "resnet-fpf": {"tune": False}}
QUICK |= {
    "pyramid": {"grid": 2},
    "gabor-fwrf": {"frequencies": 3, "top_frequency": 8},
    "cnn-romp": {"layers": "stages.0,stages.3"},
}


def refusal(space, readout):
    if space in ("vectors", "trials", "states", "sentences") and readout in ("gaussian", "flexible", "atten-rf"):
        return "is a vector"
    return "needs a readout" if space in ("tuned", "gnet") and readout not in ("flexible", "atten-rf") else None


PAIRS = [*product(SPACES, READOUTS), ("pyramid", "flexible"), ("vectors", "fused"), ("maps", "fused")]
SPACES["pyramid"], READOUTS["fused"] = ne.Pyramid(**NETWORK, layers="layer3"), ne.FusedFields(grid=2)
CASES = {name: name for name in MODELS} | {"+".join(pair): pair for pair in PAIRS if not refusal(*pair)}


def fit_tiny(data, case):
    if not isinstance(case, str):
        return ne.Model({"it": SPACES[case[0]]}, READOUTS[case[1]]).fit(data)
    known = MODELS[case].settings_type.model_fields
    return ne.fit(data, case, **{key: value for key, value in TINY.items() if key in known} | QUICK.get(case, {}))


def features_of(case, data, rows):
    """What `predict` needs of some of the images, beside their pixels."""
    if case[0] == "trials":
        return {"it": data.trials.assign(image=data.stimuli.image.to_numpy()[data.trials.stimulus])}
    return {"it": SPACES[case[0]][rows]} if case[0] in ("maps", "vectors") else None


@pytest.fixture(scope="module", autouse=True)
def fewer_gaussians():
    every = gaussian.candidate_fields
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaussian, "candidate_fields", lambda aspect: every(aspect)[::35])
        yield


@pytest.fixture(scope="module")
def data():
    """Wide images, raw units, a voxel in two ROIs, a constant voxel, one with gaps and one never measured."""
    simulated = ne.simulate(N_IMAGES, 2, image_size=48)
    responses = simulated.responses[:, [0, 1, 2, 3, 4, 5, 0]] * 20 + 300
    responses[:, 3], responses[::3, 4], responses[:, 5] = 7, np.nan, np.nan
    return ne.Dataset.from_arrays(
        [image[8:40] for image in simulated.images],
        responses,
        voxels=pd.DataFrame({"voxel": [0, 1, 2, 3, 4, 5, 0], "roi": ["=A"] * 6 + ["B"]}),
        stimuli=simulated.stimuli[["supercategory"]],
        captions=simulated.captions,
        trials=pd.DataFrame({"pupil": np.random.default_rng(1).normal(size=N_IMAGES)}),
    )


@pytest.fixture(
    scope="module", params=[pytest.param(c, id=k, marks=pytest.mark.xdist_group(k)) for k, c in CASES.items()]
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def model(data, case):
    return fit_tiny(data, case)


@pytest.mark.parametrize(("space", "readout"), [pair for pair in PAIRS if refusal(*pair)])
def test_a_pair_that_cannot_work_is_refused_before_any_work(data, space, readout, monkeypatch):
    monkeypatch.setattr(cache, "_entries", lambda *_: pytest.fail("features were asked for"))
    with pytest.raises(ValueError, match=refusal(space, readout)):
        fit_tiny(data, (space, readout))


def test_nothing_is_learned_from_the_test_set(data, case, model):
    responses = data.responses.copy()
    responses[data.test] = np.random.default_rng(0).normal(0, 1e3, (len(data.test), 7))
    other = replace(
        data,
        responses=responses,
        trial_responses=responses,
        captions=copy.copy(data.captions),
        stimuli=data.stimuli.copy(),
    )
    other.stimuli.loc[data.test, "supercategory"] = "zebra"
    for row in data.test:
        other.captions[row] = ["a zebra"]
    np.testing.assert_array_equal(fit_tiny(other, case).run.predictions, model.run.predictions)


def test_a_prediction_depends_on_its_image_alone(data, case, model):
    rows = np.r_[data.test, 0, 33]
    together = model.predict(data.images[rows], features_of(case, data, rows))
    for place in (0, -1):
        alone = model.predict(data.images[[rows[place]]], features_of(case, data, [rows[place]]))
        np.testing.assert_allclose(alone[0], together[place], atol=0.01 * 20, rtol=0)
    np.testing.assert_allclose(together[:-2], model.run.predictions, atol=0.01 * 20, rtol=0)


def test_a_saved_run_predicts_the_same(data, case, model, tmp_path):
    model.save(tmp_path)
    loaded = ne.load_model(tmp_path, features={"it": MODULE} if case[0] == "module" else None)
    inputs = data.images[:5], features_of(case, data, np.arange(5))
    np.testing.assert_array_equal(loaded.predict(*inputs), model.predict(*inputs))
    pd.testing.assert_frame_equal(loaded.run.scores, model.run.scores)
    again = ne.evaluate(loaded, data, features=features_of(case, data, np.arange(N_IMAGES)))
    np.testing.assert_allclose(again.mse, model.run.scores.mse, rtol=1e-2)
    assert {path.suffix for path in tmp_path.glob("[!.]*")} <= {".json", ".csv", ".npy", ".safetensors"}


def test_the_mean_response_is_the_mean_of_the_responses(data, case, model):
    columns = np.array([1, 3, 4, 5, 6])
    if case == "sentence-ridge" or case[0] in ("sentences", "maps", "vectors"):
        with pytest.raises(ValueError, match="no gradient"):
            model.mean_response(columns)
        return
    pixels = torch.from_numpy(data.images[:3].resized(32 if case[0] == "trials" else model.frame)) / 255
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
