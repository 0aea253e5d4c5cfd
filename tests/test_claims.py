"""Quick forms of the controls: each paper's model wins where its claim is true, and not where it is false."""

import neural_encoding as ne
from neural_encoding.papers.controls import ABLATIONS, advantages, attention_control, meaning_control, meaning_fits

NETWORK = {"backbone": "resnet18.a1_in1k", "image_size": 96}
CAPTIONER = NETWORK | {"width": 48, "grid": 3, "max_words": 9, "tune": False, "batch_size": 32}


def assert_wins_only_where_it_must(runs):
    found = advantages(runs)
    assert (found[found.roi == "true"].low > 0).all(), found
    assert (found[found.roi == "false"].advantage < 0.03).all(), found


def test_attention_helps_voxels_that_follow_the_named_object():
    data, settings = attention_control(480, 96), CAPTIONER | {"earlier_layers": "layer3", "warm_up_rate": 0.01}
    runs = {"atten-rf": ne.fit(data, "atten-rf", **settings, epochs=12)}
    # With no attention in the readout, longer training changes nothing.
    runs |= {name: ne.fit(data, "atten-rf", **settings, epochs=1, **own) for name, own in ABLATIONS.items()}
    runs["resnet-fpf"] = ne.fit(data, "resnet-fpf", **NETWORK, layers="layer3,layer4", epochs=3)
    assert_wins_only_where_it_must(runs)


def test_caption_states_help_voxels_that_follow_meaning():
    settings = CAPTIONER | {"learning_rate": 0.01, "epochs": 8}
    assert_wins_only_where_it_must(meaning_fits(meaning_control(450), 1500, 0, **settings))
