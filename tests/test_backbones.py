"""Backbones give the maps that timm defines, and a run builds its backbone again from its own folder alone."""

import copy
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import neural_encoding as ne
from neural_encoding.nets.backbone import Backbone
from neural_encoding.nets.core import Core
from neural_encoding.nets.extraction import Extractor, Tap

FAMILIES = {
    "test_resnet": 64,
    "regnetx_002": 64,
    "test_efficientnet": 64,
    "mobilenetv3_small_050": 64,
    "test_convnext": 96,  # its first stage is a cube
    "densenet121": 64,
    "test_vit": 128,  # as many patches as channels
    "deit_tiny_distilled_patch16_224": 64,
    "eva02_tiny_patch14_224": 56,
    "swin_tiny_patch4_window7_224": 64,
    "hiera_tiny_224": 224,
    "xcit_nano_12_p16_224": 64,
    "cait_xxs24_224": 224,
    "pit_ti_distilled_224": 224,
}


def maps_of(backbone, layers, pixels):
    with torch.enable_grad():  # so that the batch is not padded
        return Extractor(backbone, [Tap(layer) for layer in layers], torch.float32)(pixels)


def assert_timms_maps(backbone, pixels):
    torch.manual_seed(0)
    for norm in backbone.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.running_mean.uniform_(-0.1, 0.1), norm.weight.uniform_(0.5, 1)
    net, inputs = backbone.net, backbone.normalise(pixels)
    if hasattr(net, "forward_intermediates"):
        expected = net.forward_intermediates(inputs, intermediates_only=True)
    else:
        oracle = timm.create_model(backbone.architecture, features_only=True).eval()
        oracle.load_state_dict({key.replace(".", "_", 1): value for key, value in net.state_dict().items()})
        expected = oracle(inputs)
    if len(expected) > 5:  # a map per block
        expected = [expected[int(stage.split(".")[-1])] for stage in backbone.stages]
    found = maps_of(backbone, backbone.stages, pixels)
    assert len(found) >= 3
    for stage, ours, theirs in zip(backbone.stages, found, expected[-len(found) :], strict=True):
        assert backbone.shapes[stage] == ours.shape[1:]
        torch.testing.assert_close(ours.permute(0, 3, 1, 2), theirs, rtol=1e-3, atol=1e-3 * theirs.abs().max().item())


@pytest.mark.parametrize("name", FAMILIES)
def test_stages_are_timms_own(name):
    size = FAMILIES[name]
    assert_timms_maps(Backbone(name, False, size), torch.rand(1, size, size, 3))


def test_a_convolution_keeps_its_axes_in_a_network_with_channels_last():
    backbone, pixels = Backbone("swin_tiny_patch4_window7_224", False, 224), torch.rand(1, 224, 224, 3)
    [found] = maps_of(backbone, ["patch_embed.proj"], pixels)
    torch.testing.assert_close(found.permute(0, 3, 1, 2), backbone.net.patch_embed.proj(backbone.normalise(pixels)))
    with pytest.raises(ValueError, match="which gives no map, tokens or vector"):
        backbone.require_layers(["layers.0.blocks.0.attn"])  # a row per window


def test_an_activation_inside_a_batch_norm_can_be_read():
    inner, whole = maps_of(Backbone("test_efficientnet", False, 32), ["bn1.act", "bn1"], torch.rand(1, 32, 32, 3))
    assert torch.equal(inner, whole)


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ValueError, match=r"pit_ti_224 cannot take images of 256 pixels \(it was made for 224\)"):
        Backbone("pit_ti_224", False, 256)
    with pytest.raises(ValueError, match="coat_lite_tiny cannot be a backbone"):
        Backbone("coat_lite_tiny", False, 224)


def test_a_hiera_run_of_format_1_keeps_the_order_that_it_was_fitted_to():
    pixels, new = torch.rand(1, 224, 224, 3), Backbone("hiera_tiny_224", False, 224)
    old, again = (Backbone.rebuild(record, 224) for record in ("hiera_tiny_224", new.record))
    old.load_state_dict(new.state_dict()), again.load_state_dict(new.state_dict())
    [unrolled], [rolled], [expected] = (maps_of(backbone, ["blocks.0"], pixels) for backbone in (old, again, new))
    assert torch.equal(rolled, expected)
    assert torch.equal(new.net.reroll(unrolled.flatten(1, 2), 0), expected)


def write_network(folder, architecture, seed=0, size=32, **arguments):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    net = timm.create_model(
        architecture, num_classes=0, pretrained_cfg_overlay={"input_size": (3, size, size)}, **arguments
    )
    save_file(net.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "num_classes": 0, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": net.pretrained_cfg}))
    return f"local-dir:{folder}"


@pytest.fixture(scope="module")
def data():
    return ne.simulate(40, 1, image_size=32)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_tiny_patch16_224", {"depth": 2, "embed_dim": 24, "patch_size": 8}),
        ("test_resnet", {"act_layer": "gelu"}),  # the weights would fit without it
        ("cait_xxs24_224", {"depth": 1, "embed_dim": 16}),  # its size is in pretrained_cfg
    ],
)
def test_a_run_with_model_args_loads_without_its_source(data, tmp_path, architecture, arguments):
    name = write_network(tmp_path / "net", architecture, **arguments)
    model = ne.fit(data, "ridge", backbone=name, image_size=32, precision="float32", out=tmp_path / "run")
    shutil.rmtree(tmp_path / "net")
    np.testing.assert_array_equal(ne.load_model(tmp_path / "run").predict(data.images), model.predict(data.images))


@pytest.mark.parametrize("key", ["checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"])
def test_a_record_cannot_point_at_weights(tmp_path, key):
    with pytest.raises(ValueError, match=f"{key}' does not"):
        Backbone.rebuild({"architecture": "test_resnet", "arguments": {key: str(tmp_path / "weights")}}, 32)
    with pytest.raises(ValueError, match="not a place to fetch"):
        Backbone.rebuild({"architecture": f"local-dir:{tmp_path}"}, 32)


def test_a_finished_run_does_not_stand_for_other_weights_in_the_same_folder(data, tmp_path):
    settings = {"backbone": write_network(tmp_path / "net", "test_resnet"), "image_size": 32, "out": tmp_path / "run"}
    first = ne.fit(data, "ridge", **settings)
    np.testing.assert_array_equal(ne.fit(data, "ridge", **settings).run.predictions, first.run.predictions)
    write_network(tmp_path / "net", "test_resnet", seed=1)
    with pytest.raises(FileExistsError):
        ne.fit(data, "ridge", **settings)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit", "xcit_nano_12_p16_224"])
def test_images_that_are_not_square(name):
    backbone = Backbone(name, False, (64, 128))
    assert (backbone.image_size, backbone.frame) == ((64, 128), (64, 128))
    assert_timms_maps(backbone, pixels := torch.rand(1, 64, 128, 3))
    core, [last] = Core(backbone, tune=True), maps_of(backbone, backbone.stages[-1:], pixels)
    assert core.shape == last.shape[1:3] == (last.shape[1], 2 * last.shape[1])
    torch.testing.assert_close(core(*maps_of(backbone, [core.tap.layer], pixels)), last.flatten(1, 2))


@pytest.mark.parametrize("size", [(112, 448), (224, 320)])  # the first has as many patches as 224 x 224
def test_a_frame_that_timm_cannot_give_a_network_is_refused(size):
    with pytest.raises(ValueError, match="hiera_tiny_224 cannot take images of"):
        Backbone("hiera_tiny_224", False, size)


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(3, 6, 8, 8), nn.BatchNorm2d(6), nn.ReLU()
        self.blocks = nn.ModuleList([nn.Linear(6, 5), nn.GRU(5, 4, batch_first=True)])
        self.unused, self.gain = nn.Linear(1, 1), 1.0

    def layers(self, images):
        maps = self.conv(images.view(len(images), -1).view_as(images))  # needs the usual order in memory
        mixed = self.act(self.norm(maps)) + maps  # folding would change the second term
        tokens = self.blocks[0](torch.cat([mixed.mean((2, 3))[:, None], mixed.flatten(2).mT], 1))
        states, _ = self.blocks[1](self.act(tokens))
        return maps, tokens, states, self.gain * states[:, -1]

    def forward(self, images):
        return self.layers(images)[-1], "a label"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_your_own_module_gives_its_own_results_and_is_left_as_it_was(dtype):
    module, pixels = Mine().double(), torch.rand(3, 24, 40, 3)
    module.norm.running_mean += 1
    before, backbone = copy.deepcopy(module), Backbone(module, image_size=(24, 40))
    assert backbone.architecture.endswith("test_backbones.Mine")
    assert backbone.stages == ["conv", "norm", "blocks.0", "blocks.1", ""]
    with torch.no_grad():
        found = Extractor(backbone, [Tap("conv"), Tap("blocks.0"), Tap("blocks.1"), Tap("")], dtype)(pixels)
    assert all(layer.training for layer in module.modules()) and all(p.requires_grad for p in module.parameters())
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    maps, tokens, states, vector = before.eval().layers(pixels.permute(0, 3, 1, 2).contiguous().double())
    grids = [each[:, 1:].unflatten(1, (3, 5)) for each in (tokens, states)]
    expected = [maps.permute(0, 2, 3, 1), *grids, vector[:, None, None]]
    torch.testing.assert_close(found, [each.to(dtype) for each in expected])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x[:, :, :3, :7], (3, 7, 3)),
        (lambda x: x.reshape(len(x), -1, 6)[:, :10], (10, 1, 6)),  # tokens on no grid are all kept
        (lambda x: nn.functional.unfold(x, 8, stride=8).mT, (4, 4, 192)),
        (lambda x: {"mean": x.mean((1, 2, 3))}, (1, 1, 1)),
    ],
)
def test_shapes_of_a_module_without_weights(function, shape):
    backbone = Backbone(Function(function), image_size=32)
    assert (backbone.stages, backbone.shapes) == ([""], {"": shape})
    assert maps_of(backbone, [""], torch.rand(3, 32, 32, 3))[0].shape == (3, *shape)


@pytest.mark.parametrize(
    ("layer", "reason"), [("act", "runs 2 times"), ("unused", "never runs"), ("other", "has no layer 'other'")]
)
def test_unusable_layers_are_refused_with_the_reason(layer, reason):
    with pytest.raises(ValueError, match=reason):
        Backbone(Mine(), image_size=16).require_layers([layer])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.argmax(1), "no map, tokens or vector of floats"),
        (lambda x: x - x.mean(0), "other images of a batch"),
        (nn.functional.dropout, "random in eval mode"),
    ],
)
def test_unusable_modules_are_refused_with_the_reason(function, reason):
    with pytest.raises(ValueError, match=reason):
        Backbone(Function(function), image_size=16)


def test_a_closure_cannot_reach_the_original():
    module = Function(lambda images: module.norm(images))
    module.norm = nn.BatchNorm2d(3)
    with pytest.raises(ValueError, match="lambda or closure"):
        Backbone(module, image_size=16)
    assert module.norm.num_batches_tracked == 0
    module(torch.rand(2, 3, 4, 4))


def test_the_digest_follows_weights_and_behaviour():
    module, digests = Mine(), []
    for change in [lambda: None, lambda: setattr(module, "gain", 1.001), lambda: module.unused.bias.data.add_(1)]:
        change()
        digests += [Backbone(module, image_size=16).digest() for _ in range(2)]
    assert digests[::2] == digests[1::2] and len(set(digests)) == 3
    relu = Backbone("test_resnet", False, 32)
    same, gelu = (
        Backbone.rebuild({"architecture": "test_resnet", "arguments": {"act_layer": act}}, 32)
        for act in ("relu", "gelu")
    )
    same.load_state_dict(relu.state_dict()), gelu.load_state_dict(relu.state_dict())
    Core(same, tune=True)  # a model that tunes shares the cached trunk with one that does not
    assert same.digest() == relu.digest() != gelu.digest()
