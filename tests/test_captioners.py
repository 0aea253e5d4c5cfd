"""Captioners that are trained alone, handed on, or read from the public checkpoint."""

import numpy as np
import pytest
import torch
from conftest import TINY, TINY_OPTIONS
from public_captioner import write_public_checkpoint

import neural_encoding as ne


def test_a_captioner_trained_alone_serves_other_models(cli, small, folder, tmp_path):
    for name in ("trials.csv", "responses.npy"):
        (folder / name).unlink()
    assert "top-5" in cli("fit", folder, "--model", "captioner", "--out", tmp_path / "alone", *TINY_OPTIONS)
    alone = ne.load_model(tmp_path / "alone")
    printed = cli("caption", tmp_path / "alone", folder / "images", "--beam", 5).splitlines()
    captions = alone.caption(small.images, beam_width=5)
    assert printed == [f"{name}.png\t{caption}" for name, caption in zip(small.stimuli.image, captions)]

    small.captions = [[] for _ in small.captions]
    icfvem = ne.fit(small, "icfvem", captioner=tmp_path / "alone", max_words=12)
    assert icfvem.caption(small.images) == captions
    atten_rf = ne.fit(small, captioner=tmp_path / "alone", max_words=12, epochs=1)
    assert atten_rf.facts["captioner_may_have_seen_test_images"]
    assert torch.equal(atten_rf.captioner.net.captioner.gate.weight, alone.net.captioner.gate.weight)


def test_the_public_checkpoint_computes_what_its_own_code_does(cli, small, tmp_path):
    path, encoder, decoder = write_public_checkpoint(tmp_path / "public")
    few = ne.Dataset.from_arrays(small.images[:12], small.responses[:12])
    ne.fit(few, "icfvem", captioner=path, max_words=5, precision="float32", device="cpu", out=tmp_path / "run")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    model = ne.load_model(tmp_path / "run", "cpu")
    [(words, maps)] = model.attention(small.images[0])
    pixels = torch.from_numpy(small.images[:1].resized(256)) / 255
    states, attention, _ = decoder(encoder(pixels)[0], [model.captioner.words.index(word) for word in words])
    np.testing.assert_allclose(maps.reshape(attention.shape), attention, atol=1e-5)
    np.testing.assert_allclose(model.features(small.images[0])[0], states.amax(dim=0), atol=1e-4)

    few.save(tmp_path / "few.h5")
    cli("fit", tmp_path / "few.h5", "--captioner", path, "--out", tmp_path / "other", fails=path.name)


def test_a_captioner_has_no_voxels_to_work_on(cli, folder, tmp_path):
    alone = tmp_path / "runs" / "alone"
    cli("fit", folder, "--model", "captioner", "--out", alone, *TINY_OPTIONS)
    cli("predict", alone, folder, "--out", tmp_path / "new.npy", fails="predicts no responses")
    cli("fields", alone, "--out", tmp_path / "fields.csv", fails="predicts no responses")
    cli("report", alone, "--out", tmp_path, fails="is a captioner")
    cli("fit", folder, "--model", "icfvem", "--captioner", alone, "--out", alone.with_name("icfvem"))
    cli("report", alone.parent, "--out", tmp_path)
    assert "1 fit ·" in (tmp_path / "index.html").read_text()


def test_a_run_without_a_captioner_is_refused(cli, small, folder, tmp_path):
    ne.fit(small, "ridge", backbone="test_resnet", pretrained=False, image_size=32, out=tmp_path / "ridge")
    cli("caption", tmp_path / "ridge", folder / "images", fails="has no captioner")
    with pytest.raises(ValueError, match="no trained captioner"):
        ne.fit(small, **TINY, captioner=tmp_path / "ridge")
