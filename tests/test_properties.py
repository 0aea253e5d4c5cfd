"""Rules that hold for all inputs."""

import csv

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from neural_encoding import metrics
from neural_encoding.data.formats.tables import read_written_table, write_table
from neural_encoding.data.trials import choose_tenth, zscore_sessions
from neural_encoding.data.vocabulary import Vocabulary, tokenize

seeds = st.integers(0, 2**32)
texts = st.text(st.sampled_from("=+-@'\",;\t\n aN1.é<$"), min_size=1, max_size=8)


@given(seeds, st.floats(0.01, 100), st.floats(-100, 100))
def test_pcc_ignores_gain_and_offset_and_bounds_r2(seed, gain, offset):
    responses, predictions = np.random.default_rng(seed).normal(size=(2, 12, 3))
    r = metrics.pcc(responses, predictions)
    np.testing.assert_allclose(metrics.pcc(responses, gain * predictions + offset), r, atol=1e-8)
    assert (metrics.r2(responses, gain * predictions + offset) <= r**2 + 1e-9).all()


@given(st.sets(st.text(max_size=6), min_size=1, max_size=60), st.randoms())
def test_the_test_set_depends_on_names_alone(names, random):
    ordered, shuffled = sorted(names), random.sample(sorted(names), len(names))
    chosen = [{name for name, mark in zip(order, choose_tenth(order, "test")) if mark} for order in (ordered, shuffled)]
    assert chosen[0] == chosen[1]
    assert len(chosen[0]) == max(1, round(len(names) / 10))


@given(seeds)
def test_test_trials_never_reach_training_values(seed):
    rng = np.random.default_rng(seed)
    first = rng.normal(size=(30, 2)).astype(np.float32)
    is_training = rng.random(30) < 0.5
    is_training[:6] = True
    second = np.where(is_training[:, None], first, np.float32(99))
    for trials in (first, second):
        zscore_sessions(trials, np.arange(30) % 3, is_training)
    np.testing.assert_array_equal(first[is_training], second[is_training])


@given(st.text(max_size=60))
def test_a_caption_survives_its_own_vocabulary(caption):
    vocabulary = Vocabulary.of([caption])
    assert vocabulary.decode(vocabulary.encode(caption)) == " ".join(tokenize(caption))


@given(st.lists(texts, min_size=1, max_size=5))
def test_written_text_is_no_formula_and_comes_back(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(pd.DataFrame({"roi": names, "pcc": -0.5}), path)
    with path.open(newline="", encoding="utf-8") as file:
        assert not any(row["roi"].startswith(tuple("=+-@\t")) for row in csv.DictReader(file))
    assert read_written_table(path).roi.tolist() == names
