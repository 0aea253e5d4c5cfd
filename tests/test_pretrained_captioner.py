"""A pretrained captioner: a tiny random SmolVLM for the plumbing, and the real one on two photographs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import TINY, write_folder
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import neural_encoding as ne
from neural_encoding.data.images import as_images
from neural_encoding.data.vocabulary import tokenize
from neural_encoding.models import registry
from neural_encoding.nets.describer import DEFAULT_CAPTIONER, MAX_TOKENS, Describer
from neural_encoding.papers.fits import Fit
from neural_encoding.papers.words import predict_by_word, voxel_words


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny-vlm"
    pieces = ["<unk>", "▁A", "▁red", "▁blue", "▁star", "▁dog", "▁on", "▁sun", "fish", "▁cat", ",", ".", "▁sky"]
    tokenizer = Tokenizer(models.WordLevel({piece: number for number, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Replace("▁", " ")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.2}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        text_config=sizes | {"model_type": "llama", "num_hidden_layers": 5, "vocab_size": len(pieces)},
        scale_factor=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def looks(monkeypatch, tmp_path):
    """The size of each batch that a captioner looks at, from an empty cache."""
    monkeypatch.setenv("NEURAL_ENCODING_CACHE", str(tmp_path / "cache"))
    sizes, forward = [], Describer.forward
    monkeypatch.setattr(Describer, "forward", lambda net, pixels: sizes.append(len(pixels)) or forward(net, pixels))
    return sizes


@pytest.fixture
def uncaptioned():
    data = ne.simulate(100, 2, image_size=32)
    data.captions = [[] for _ in data.captions]
    return data


def test_the_real_model_says_what_transformers_makes_it_say(recordings):
    net, processor = Describer.named(DEFAULT_CAPTIONER), transformers.AutoProcessor.from_pretrained(DEFAULT_CAPTIONER)
    pixels = as_images(recordings / "coco")[[31, 91]].resized(512)
    tokens, states = net(torch.from_numpy(pixels) / 255)
    assert "cat" in net.words(tokens[0])[0]
    assert {"women", "tennis"} <= set(net.words(tokens[1])[0])

    # One pass of the library's own route, over the finished caption: each token must be its greedy choice.
    asked = [{"type": "image"}, {"type": "text", "text": "Describe this image in one short sentence."}]
    prompt = processor.apply_chat_template([{"role": "user", "content": asked}], add_generation_prompt=True)
    inputs = processor(
        text=f"{prompt} {net.sentence(tokens[0])}",
        images=[Image.fromarray(pixels[0])],
        do_image_splitting=False,
        size={"longest_edge": 512},
        return_tensors="pt",
    )
    found, own = net.model(**inputs, output_hidden_states=True), tokens[0][tokens[0] >= 0]
    assert found.logits[0, -len(own) : -1].argmax(dim=1).tolist() == own[1:].tolist()
    expected = torch.stack([found.hidden_states[depth][0, -len(own) - 1 : -1] for depth in (6, 12, 18, 24, 30)])
    expected /= expected.square().mean(dim=2, keepdim=True).sqrt()
    np.testing.assert_allclose(states[0, :, : len(own)].float(), expected, atol=2e-3, rtol=2e-3)


def test_a_caption_does_not_depend_on_its_batch(tiny, uncaptioned):
    net, pixels = Describer.named(str(tiny)), torch.from_numpy(uncaptioned.images[:24].resized(32)) / 255
    tokens, states = net(pixels)
    assert len(set((tokens >= 0).sum(dim=1).tolist())) > 1  # so some leave the batch before others
    for row in range(0, 24, 3):
        alone = net(pixels[[row]])
        assert torch.equal(alone[0][0], tokens[row])
        np.testing.assert_allclose(alone[1][0], states[row], atol=4e-3)


def test_a_word_has_the_state_of_its_first_token(tiny):
    net = Describer.named(str(tiny))
    tokens = torch.tensor([1, 2, 10, 7, 8, 6, 12, 11] + [-1] * (MAX_TOKENS - 8))
    assert net.sentence(tokens) == "A red, sunfish on sky."
    assert net.words(tokens) == (["a", "red", "sunfish", "on", "sky"], [0, 1, 3, 5, 6])


def test_captioning_resumes_and_goes_by_content(tiny, uncaptioned, looks, monkeypatch):
    forward = Describer.forward

    def killed(net, pixels):
        if sum(looks) == 96:
            raise KeyboardInterrupt
        return forward(net, pixels)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Describer, "forward", killed)
        ne.caption(uncaptioned.images, tiny)
    looks.clear()
    table = ne.caption(uncaptioned.images, tiny)
    assert sum(looks) == 100 - 64
    looks.clear()
    assert list(ne.caption(uncaptioned.images[::-7], tiny).caption) == list(table.caption)[::-7]
    assert not looks
    ne.caption(uncaptioned.images[:3], tiny, image_size=16)
    assert looks == [3]


def test_captions_stay_marked_wherever_they_go(cli, tiny, small, tmp_path):
    folder = write_folder(small, tmp_path / "recording")
    cli("caption", folder, "--captioner", tiny, "--out", folder / "captions.csv", fails="already exists")
    pd.read_csv(folder / "captions.csv")[:10].to_csv(folder / "captions.csv", index=False)
    cli("caption", folder, "--captioner", tiny, "--out", tmp_path / "data.h5")
    data = ne.load_dataset(tmp_path / "data.h5")
    human = {f"{name}.png": texts[:1] for name, texts in zip(small.stimuli.image[:10], small.captions)}
    assert human.items() <= dict(zip(data.stimuli.image, data.captions)).items()
    assert list(data.stimuli.model_labelled_by) == ["" if name in human else "tiny-vlm" for name in data.stimuli.image]
    assert "model-labelled by tiny-vlm" in cli("info", tmp_path / "data.h5")
    assert ne.combine({"a": data, "b": data}).caption_models == ["tiny-vlm"]

    printed = cli("caption", tmp_path / "data.h5", "--captioner", tiny)
    cli("caption", folder, "--captioner", tiny, "--out", folder / "captions.csv", "--overwrite")
    table = pd.read_csv(folder / "captions.csv")
    assert set(table.model_labelled_by) == {"tiny-vlm"}
    assert "model-labelled" in printed and f"{table.image[20]}\t{table.caption[20]}\n" in printed
    assert ne.load_dataset(folder).caption_models == ["tiny-vlm"]

    once = TINY | {"epochs": 1, "tune": False}
    ne.fit(data, "captioner", out=tmp_path / "own", **once)
    ne.fit(small, "captioner", captions_from=folder, out=tmp_path / "outside", **once)
    ne.fit(small, "icfvem", captioner=tmp_path / "outside", max_words=4, out=tmp_path / "later")
    for run in ("own", "outside", "later"):
        assert ne.read_run(tmp_path / run).config["captions_model_labelled_by"] == ["tiny-vlm"]
    cli("report", tmp_path / "later", "--out", tmp_path / "report")
    assert "Model-labelled captions, by tiny-vlm" in (tmp_path / "report" / "index.html").read_text()


@pytest.mark.parametrize("name", ["icfvem", "sentence-ridge"])
def test_a_run_needs_one_look_and_nothing_else(cli, name, tiny, uncaptioned, looks, tmp_path, monkeypatch):
    copy, images = shutil.copytree(tiny, tmp_path / "vlm"), uncaptioned.images[uncaptioned.test]
    captions = list(ne.caption(uncaptioned.images, copy).caption[uncaptioned.test])
    model = ne.fit(uncaptioned, name, captioner=copy, out=tmp_path / "run")
    assert model.caption(images) == captions
    assert sum(looks) == 100
    assert model.facts["captioner_may_have_seen_test_images"]
    assert model.run.config["captions_model_labelled_by"] == ["vlm"]

    shutil.rmtree(copy)
    loaded = ne.load_model(tmp_path / "run")
    np.testing.assert_allclose(loaded.predict(images), model.run.predictions, atol=1e-4)
    assert sum(looks) == 100
    monkeypatch.setenv("NEURAL_ENCODING_CACHE", str(tmp_path / "another machine"))
    np.testing.assert_allclose(loaded.predict(images), model.run.predictions, atol=0.01)
    np.testing.assert_allclose(
        loaded.respond(torch.from_numpy(images.resized(32)) / 255), loaded.predict(images), atol=0.01
    )
    assert list(ne.caption(images, tmp_path / "run").caption) == captions
    if name == "sentence-ridge":
        source = model.captioner.language_model
        tokens = transformers.AutoTokenizer.from_pretrained(source)(captions[0], return_tensors="pt")
        expected = transformers.AutoModel.from_pretrained(source)(**tokens).last_hidden_state.mean(dim=1).detach()
        np.testing.assert_allclose(loaded.features(images)[:1], expected, atol=1e-4)


@pytest.mark.parametrize("over_words", ["max", "mean"])
def test_icfvem_finds_a_planted_unit(tiny, uncaptioned, over_words):
    tokens, states = Describer.named(str(tiny))(torch.from_numpy(uncaptioned.images.resized(32)) / 255)
    units = [state[2, row >= 0, 7].float().numpy() for row, state in zip(tokens, states)]
    planted = np.array([getattr(unit, over_words)() for unit in units])
    data = ne.Dataset.from_arrays(uncaptioned.images, np.c_[planted, -planted])
    model = ne.fit(data, "icfvem", captioner=tiny, depths="1,3,5", over_words=over_words)
    assert model.facts["layer_by_roi"] == {"all": "layer3"}
    assert model.run.scores.pcc.min() > 0.999

    [(words, responses)] = predict_by_word(model, data.images[:1])
    assert words == tokenize(model.caption(data.images[:1])[0])
    np.testing.assert_allclose(responses[:, 0], units[0][model.captioner.net.describer.words(tokens[0])[1]], atol=0.02)
    assert voxel_words([Fit(model, data)], 0.5).real.to_numpy().sum() > 0


def test_it_is_the_default_only_where_nothing_could_train_an_lstm(cli, tiny, small, uncaptioned, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "DEFAULT_CAPTIONER", str(tiny))
    uncaptioned.save(tmp_path / "data.h5")
    printed = cli("fit", tmp_path / "data.h5", "--model=icfvem", "--folds=2", "--out", tmp_path / "run")
    assert "There are no captions, so icfvem takes model-labelled ones" in printed
    assert ne.read_run(tmp_path / "run").config["captions_model_labelled_by"] == ["tiny-vlm"]
    assert ne.fit(uncaptioned, "icfvem").captioner.kind == "PretrainedStates"
    stack = ne.fit(
        uncaptioned,
        "stack",
        members="icfvem,ridge",
        captioner=tiny,
        backbone="test_resnet",
        pretrained=False,
        image_size=32,
    )
    assert [space.kind for space in stack.spaces.by_name.values()] == ["PretrainedStates", "Network"]
    assert registry.with_captioner("icfvem", small, {}) == {}
    with pytest.raises(ValueError, match="needs captions"):
        ne.fit(uncaptioned, "icfvem", preset="paper")


def test_mistakes(cli, tiny, folder, tmp_path):
    fit = ["fit", folder, "--out", tmp_path / "run", "--captioner", tiny]
    cli(*fit, "--model=atten-rf", fails="let it write the captions")
    cli(*fit, "--model=icfvem", "--set=preset=paper", fails="with a pretrained captioner has no setting 'preset'")
    cli("caption", folder, "--captioner", tiny, "--beam", 5, fails="takes no beam")
    cli("caption", folder, "--captioner", tiny, "--image-size", 20, fails="a multiple of 8, up to 32")
    cli("caption", folder, "--captioner", tmp_path / "nowhere", fails="no run or model folder")
    cli("caption", tiny, folder, "--captioner", tiny, fails="at most one")

    broken = shutil.copytree(tiny, tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] += 1
    (broken / "config.json").write_text(json.dumps(config))
    cli("caption", broken, folder, fails="of its weights")
    (broken / "model.safetensors").write_bytes(b"cut short")
    cli("caption", broken, folder, fails="Cannot read the captioner")
    (broken / "model.safetensors").rename(broken / "pytorch_model.bin")
    cli("caption", broken, folder, fails="Cannot read the captioner")
