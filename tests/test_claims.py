"""Quick forms of the controls: each paper's model wins where its claim is true, and not where it is false."""

import neural_encoding as ne
from neural_encoding.papers.controls import ABLATIONS, advantages, attention_control, meaning_control, taught_captioner

BACKBONE = "resnet18.a1_in1k"
CAPTIONER = {"backbone": BACKBONE, "width": 64, "max_words": 9, "batch_size": 32, "learning_rate": 4e-3}


def assert_wins_only_where_it_must(runs):
    found = advantages(runs).set_index("roi").round(3)
    assert (found.loc[["true"]].low > 0).all(), found
    assert (found.loc[["false"]].advantage < 0.02).all(), found


def test_attention_helps_voxels_that_follow_the_named_object():
    data = attention_control(120, 240)
    with taught_captioner("marked", 900, 128, **CAPTIONER, grid=4, epochs=10) as captioner:
        variants, quick = (
            {"atten-rf": {}} | ABLATIONS,
            {"captioner": captioner, "earlier_layers": "layer2", "epochs": 1},
        )
        runs = {name: ne.fit(data, "atten-rf", **quick, **own) for name, own in variants.items()}
    runs["resnet-fpf"] = ne.fit(data, "resnet-fpf", backbone=BACKBONE, layers="layer2,layer4", epochs=3)
    assert_wins_only_where_it_must(runs)


def test_caption_states_help_voxels_that_follow_meaning():
    data = meaning_control(100, 200)
    with taught_captioner("meaning", 2000, 96, **CAPTIONER, grid=3, epochs=10) as captioner:
        runs = {name: ne.fit(data, name, captioner=captioner, tune=False) for name in ("icfvem", "cnn-romp")}
    assert_wins_only_where_it_must(runs)
