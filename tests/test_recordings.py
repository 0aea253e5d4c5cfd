"""Fits to real recordings, made small. benchmarks/accuracy.py has the full-size ones."""

import pandas as pd


def test_atten_rf_predicts_v4(cli, recordings, tmp_path):
    small = ["--backbone", "resnet18.a1_in1k", "--set", "image_size=64", "--set", "width=32", "--epochs", 2]
    cli("fit", recordings / "v4/201025", "--captions-from", recordings / "coco", "--out", tmp_path, *small)
    assert pd.read_csv(tmp_path / "scores.csv").pcc.mean() > 0.3  # 200 test images put chance near 0 ± 0.07
