"""The scientific rules that are particular to Atten-RF. test_every_model.py has the rest."""

import numpy as np
import pytest
import torch
from conftest import TINY, write_folder

import neural_encoding as ne
from neural_encoding.nets.backbone import Backbone


def test_test_captions_reach_scores_only_when_asked_for(small):
    for row in small.test:
        small.captions[row] = ["a zebra and a star and a star"]
    own, true = (ne.fit(small, **TINY, test_captions=which) for which in ("own", "true"))
    assert "zebra" not in own.captioner.words
    np.testing.assert_array_equal(true.predict(small.images[small.test]), own.run.predictions)
    assert not np.array_equal(true.run.predictions, own.run.predictions)
    assert 0 <= own.facts["test_top5_teacher_forced"] <= 1


def test_uncaptioned_stimuli_learn_from_outside_captions_without_the_test_images(small, folder, caplog):
    name = small.stimuli.image[small.test[0]]
    with (folder / "captions.csv").open("a") as file:
        file.write(f"{name}.png,a zebra\n")
    small.captions = [[] for _ in small.captions]
    model = ne.fit(small, **TINY, captions_from=folder)
    assert f"Dropped {len(small.test)} of 60" in caplog.text
    assert "circle" in model.captioner.words
    assert "zebra" not in model.captioner.words
    assert model.run.history.caption_loss.diff().iloc[-1] < 0


def test_changed_outside_captions_are_another_fit(small, tmp_path):
    corpus = write_folder(ne.simulate(20, seed=1, image_size=48), tmp_path / "corpus")
    ne.fit(small, **TINY, captions_from=corpus, out=tmp_path / "run")
    with (corpus / "captions.csv").open("a") as file:
        file.write("scene00001.png,a zebra\n")
    with pytest.raises(FileExistsError):
        ne.fit(small, **TINY, captions_from=corpus, out=tmp_path / "run")


def test_only_the_last_stage_leaves_its_pretrained_weights(small):
    model = ne.fit(small, **TINY | {"backbone": "resnet18.a1_in1k", "pretrained": True}, warm_up_rate=0)
    tuned = model.captioner.network.net.state_dict()
    for name, pretrained in Backbone("resnet18.a1_in1k", True, 64).net.state_dict().items():
        is_trained = name.startswith("layer4") and name.endswith(("weight", "bias"))
        assert torch.equal(tuned[name].cpu(), pretrained) != is_trained, name
        assert (tuned[name].cpu() - pretrained).abs().max() < 14 * 3e-4  # 14 steps of Adam at 1e-4


def test_validation_uses_own_captions_and_the_best_epoch_is_kept(small):
    from neural_encoding.data.trials import choose_tenth

    model = ne.fit(small, **TINY | {"epochs": 30, "patience": 2, "learning_rate": 0.03, "warm_up_rate": 0})
    history = model.run.history
    assert history.val_loss.idxmin() == len(history) - 3
    rows = small.train[choose_tenth(small.stimuli.image[small.train], "validation")]
    errors = (model.predict(small.images[rows]) - small.responses[rows]) / small.responses[small.train].std(axis=0)
    assert np.mean(errors**2) == pytest.approx(history.val_loss.min(), rel=1e-3)


def test_the_papers_preset(small):
    model = ne.fit(small, **TINY, preset="paper")
    settings, history = model.settings, model.run.history
    assert settings.learning_rate == settings.backbone_learning_rate == settings.field_learning_rate == 1e-3
    assert (history.val_loss > history.val_mse + history.val_caption_loss).all()


@pytest.mark.parametrize(
    ("switch", "captioner_matters"),
    [
        ({}, True),
        ({"attention": False}, False),
        ({"atten_rf": False}, False),
        ({"receptive_field": False}, False),
        ({"channel_attention": False, "tune": False, "closed_form": False}, True),
        ({"multitask": True}, True),
        ({"tune": False, "earlier_layers": "stages.2"}, True),
        ({"tune": False, "earlier_layers": "stages.2", "atten_rf": False}, False),
        ({"tune": False, "receptive_field": False}, False),
        ({"earlier_layers": "stages.0,stages.2"}, True),
    ],
)
def test_variants_cut_what_they_name_and_reload(small, tmp_path, switch, captioner_matters):
    model = ne.fit(small, **TINY | {"epochs": 1} | switch, out=tmp_path)
    loaded, images = ne.load_model(tmp_path), small.images[small.test]
    np.testing.assert_allclose(before := loaded.predict(images), model.run.predictions, atol=1e-5)
    assert ("category_loss" in model.run.history) == ("multitask" in switch)
    has_equation_3 = any("channel_attention" in name for name in model.readout.net.state_dict())
    assert has_equation_3 == (not switch.keys() & {"channel_attention", "receptive_field", "tune"})
    assert (np.ptp(model.attention(images)[0].maps) == 0) == ("attention" in switch)
    loaded.captioner.net.captioner.score.weight.mul_(-50)
    assert np.array_equal(loaded.predict(images), before) != captioner_matters


def test_a_corpus_smaller_than_an_epoch_has_steps(small, tmp_path):
    corpus = write_folder(ne.simulate(3, seed=1, image_size=48), tmp_path / "corpus")
    assert len(ne.fit(small, **TINY, captions_from=corpus).run.history) == 2


def test_a_stack_resumes_its_trained_members(small, tmp_path, monkeypatch, caplog):
    members = [{"model": "atten-rf", **TINY}, "ridge:test_resnet:image_size=32"]
    with monkeypatch.context() as patch:
        patch.setattr("neural_encoding.readouts.mix.mix_in_blocks", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ne.fit(small, "stack", members=members, pretrained=False, out=tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        ne.fit(small, "ridge", out=tmp_path)
    model = ne.fit(small, "stack", members=members, pretrained=False, out=tmp_path)
    assert "Resuming after epoch 2" in caplog.text
    np.testing.assert_allclose(
        ne.load_model(tmp_path).predict(small.images[small.test]), model.run.predictions, atol=1e-5
    )


@pytest.mark.parametrize("variant", [{"grid": 6}, {"atten_rf": False}, {"grid": 2, "field_learning_rate": 0.2}])
def test_no_field_dies(variant):
    data = ne.simulate(900, 8, image_size=64, n_test=200, noise=2.5, seed=5)
    small = {"backbone": "resnet18.a1_in1k", "image_size": 64, "width": 16, "max_words": 3, "warm_up_rate": 0}
    model = ne.fit(data, "atten-rf", **small, closed_form=False, epochs=4, **variant)
    assert model.run.predictions.std(axis=0).min() > 0.05
    assert model.run.scores.pcc.mean() > 0.2


def test_a_tuned_backbone_is_not_solved_in_closed_form(small):
    with pytest.raises(ValueError, match="closed_form needs tune=false"):
        ne.fit(small, **TINY, closed_form=True)


def test_a_captioner_does_not_stop_while_it_says_the_same_of_every_image(small):
    """Blank images give it nothing to go by, and at this rate the loss stalls at once."""
    blank = ne.Dataset.from_arrays(np.zeros((60, 48, 48, 3), np.uint8), small.responses, captions=small.captions)
    with pytest.warns(ne.NeuralEncodingWarning, match="still repeats itself"):
        stalled = ne.fit(blank, "captioner", **TINY | {"epochs": 4, "tune": False}, patience=1, learning_rate=1e-12)
    assert [row["degenerate"] for row in stalled.history] == [1] * 4
