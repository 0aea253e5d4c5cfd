"""Reading the public captioner's checkpoint: whole, cut, corrupted and hostile."""

import os
import pickle
import tracemalloc
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from public_captioner import WORDS, DecoderWithAttention, Encoder, save_checkpoint, write_public_checkpoint
from torch import nn

from neural_encoding.models.public_checkpoint import read_public_checkpoint
from neural_encoding.nets.backbone import Backbone
from neural_encoding.nets.captioner import Captioner

HEADER = b"".join(pickle.dumps(part, protocol=2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))


def small_models():
    torch.manual_seed(0)
    layers = [nn.ReLU() if index in (2, 3) else nn.Conv2d(2, 2, 1) for index in range(10)]
    return Encoder(nn.Sequential(*layers)), DecoderWithAttention(2, 2, len(WORDS))


@pytest.fixture(scope="module", params=[True, False], ids=["legacy", "zip"])
def small_file(request, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"), *small_models(), legacy=request.param)


@pytest.mark.parametrize("legacy", [True, False])
def test_our_networks_compute_what_the_tutorials_do(tmp_path, legacy):
    path, their_encoder, their_decoder = write_public_checkpoint(tmp_path, legacy=legacy)
    encoder, decoder, words = read_public_checkpoint(path)
    assert words == WORDS
    backbone, captioner = Backbone("resnet18", False, 96), Captioner(512, 3, len(words), width=16).eval()
    backbone.net.load_state_dict(encoder)
    captioner.load_state_dict(decoder)
    pixels, caption = torch.rand(1, 96, 96, 3), [1, 2, 4, 9]
    reading = captioner(backbone.net(backbone.normalise(pixels)).flatten(2).mT, [caption])
    ours = [reading.states, reading.attention, captioner.word_scores(reading.states)]
    torch.testing.assert_close(ours, their_decoder(their_encoder(pixels)[0], caption), atol=1e-4, rtol=1e-4)


def test_pytorch_0_4_parameters_views_and_card_storages(tmp_path, monkeypatch):
    encoder, decoder = small_models()
    decoder.fc.weight.data = torch.randn(5, 12)[1:3, 2:].T
    monkeypatch.setattr(nn.Parameter, "__reduce_ex__", lambda self, _: (nn.Parameter, (self.data, True)))
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    assert torch.equal(
        read_public_checkpoint(save_checkpoint(tmp_path, encoder, decoder))[1]["output.weight"], decoder.fc.weight
    )


def test_nothing_that_the_file_names_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    encoder, decoder = small_models()
    decoder.extra = OrderedDict(trap=Trap())
    assert read_public_checkpoint(save_checkpoint(tmp_path, encoder, decoder))[2] == WORDS
    assert not (tmp_path / "sprung").exists()


@given(st.floats(0.01, 0.999))
def test_a_truncated_file_says_so(small_file, share):
    whole, cut = small_file.read_bytes(), small_file.with_name("cut.pth.tar")
    cut.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ValueError, match=r"cut\.pth\.tar: it is truncated"):
        read_public_checkpoint(cut)


@given(st.lists(st.tuples(st.integers(0, 2**20), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_a_corrupted_file_loads_or_is_refused_by_name(small_file, damage):
    content, damaged = bytearray(small_file.read_bytes()), small_file.with_name("damaged.pth.tar")
    for place, noise in damage:
        content[place % len(content) : place % len(content) + len(noise)] = noise
    damaged.write_bytes(content)
    try:
        assert read_public_checkpoint(damaged)[2] == WORDS
    except ValueError as error:
        assert "damaged.pth.tar" in str(error)


@pytest.mark.parametrize(
    "body",
    [
        b"Nr\xff\xff\xff\x7f.",
        b"X\xff\xff\xff\x7f.",
        b"\x96\x00\x00\x00\x40\x00\x00\x00\x00.",
        b"}N" + b"\x85" * 200_000 + b"Ns.",
        b"}N" + b"2\x86" * 100 + b"Ns.",
        b"ca\nb\nq\x00(" + b"N" * 5000 + b"tq\x01" + b"h\x00h\x01R" * 5000 + b".",
    ],
    ids=["far memo", "long string", "long bytearray", "deep key", "branching key", "repeated arguments"],
)
def test_a_small_pickle_takes_little_memory(tmp_path, body):
    (tmp_path / "file").write_bytes(HEADER + body + b"].")
    tracemalloc.start()
    with pytest.raises(ValueError, match="Cannot read"):
        read_public_checkpoint(tmp_path / "file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_huge_tensors_endless_models_and_compressed_members_are_refused(tmp_path):
    encoder, decoder = small_models()
    decoder.fc.weight.data = torch.zeros(1).expand(10**5, 10**5)
    with pytest.raises(ValueError, match="larger than the file"):
        read_public_checkpoint(save_checkpoint(tmp_path, encoder, decoder))
    encoder.again = encoder
    with pytest.raises(ValueError, match="too many parts"):
        read_public_checkpoint(save_checkpoint(tmp_path, encoder, decoder))
    with zipfile.ZipFile(tmp_path / "packed.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(10**6))
    with pytest.raises(ValueError, match="unpack it"):
        read_public_checkpoint(tmp_path / "packed.zip")


def test_the_word_map_must_be_the_checkpoints(tmp_path):
    path, word_map = save_checkpoint(tmp_path, *small_models()), tmp_path / "WORDMAP_shapes.json"
    (tmp_path / "WORDMAP_other.json").write_text("{}")
    assert read_public_checkpoint(path)[2] == WORDS
    gapped = word_map.read_text().replace("9", "10")
    for text, message in [("[]", "not a JSON object"), ('{"a": 1}', "has 1 words"), (gapped, "without gaps")]:
        word_map.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_public_checkpoint(path)
    word_map.unlink(), (tmp_path / "WORDMAP_other.json").unlink()
    with pytest.raises(ValueError, match="needs its one WORDMAP"):
        read_public_checkpoint(path)
