"""Users' images and arrays: their pairing, their copies and their bit depth."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter
from scipy import sparse

import neural_encoding as ne
from neural_encoding.data.captions import Corpus
from neural_encoding.data.images import as_images

PIXELS = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
VALUES = np.random.default_rng(1).integers(9, size=(12, 3)).astype(np.float32)
NUMBERED = [f"{number}.png" for number in range(1, 13)]


def write(folder, names, pictures=PIXELS):
    for name, pixels in zip(names, pictures):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    return folder


def assert_paired(data):
    rows = [next(row for row, pixels in enumerate(PIXELS) if (pixels == image).all()) for image in data.images]
    np.testing.assert_array_equal(data.responses, VALUES[rows])


@pytest.mark.parametrize(
    "container",
    [
        lambda values: np.ma.masked_equal(np.nan_to_num(values, nan=999).astype(int), 999),
        lambda values: list(np.ma.masked_equal(np.nan_to_num(values, nan=999), 999)),
        sparse.coo_matrix,
        lambda values: pd.DataFrame(values).astype({0: "Int64", 1: "Float64", 2: "Sparse[float]"}),
        np.transpose,
    ],
)
def test_containers_keep_their_values_and_gaps(container):
    values = VALUES.copy()
    values[[2, 5], [0, 1]] = np.nan
    np.testing.assert_array_equal(ne.Dataset.from_arrays(PIXELS, container(values)).responses, values)


def test_unpadded_numbers_are_paired_by_name_or_refused(tmp_path):
    write(tmp_path, NUMBERED)
    with pytest.raises(ValueError, match=r"order.*12\.png before 2\.png"):
        ne.Dataset.from_arrays(tmp_path, VALUES)
    table = pd.DataFrame(VALUES, NUMBERED).sample(frac=1, random_state=0)
    for responses in (table, table.T, table.reset_index(names="image"), table.rename(lambda name: int(name[:-4]))):
        assert_paired(ne.Dataset.from_arrays(tmp_path, responses))
    assert_paired(ne.Dataset.from_arrays(tmp_path, VALUES, names=NUMBERED))
    assert_paired(ne.Dataset.from_arrays([tmp_path / name for name in NUMBERED], VALUES))
    with pytest.raises(ValueError, match=r"named 99\.png"):
        ne.Dataset.from_arrays(tmp_path, table.rename({"3.png": "99.png"}))


def test_images_in_subfolders_keep_their_names(cli, tmp_path):
    names = ["blank.png", *(f"{kind}/{letter}.png" for kind in ("faces", "houses") for letter in "abcde"), "z/y/a.png"]
    images, run = write(tmp_path / "new", names), tmp_path / "run"
    (images / "faces" / "loop").symlink_to(images)
    data = ne.Dataset.from_arrays(images, VALUES)
    assert list(data.stimuli.image) == names
    model = ne.fit(data, "gabor-fwrf", out=run, image_size=32, frequencies=2, top_frequency=6)
    cli("predict", run, images, "--out", tmp_path / "out.npy")
    cli("rank", run, images, "--out", tmp_path / "ranks.csv")
    assert list(pd.read_csv(tmp_path / "out.images.csv").image) == names
    assert list(pd.read_csv(tmp_path / "ranks.csv").sort_values("row").image) == names
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), model.predict(PIXELS), atol=1e-4)


def test_columns_of_trials_are_kept_even_under_our_names(tmp_path):
    log = pd.DataFrame({"stimulus": list("abcdefghijkl"), "onset": np.arange(12) / 2, "session": [1, 2] * 6})
    with pytest.warns(UserWarning, match="given_stimulus"):
        ne.Dataset.from_arrays(PIXELS, VALUES, trials=log).save(tmp_path / "data.h5")
    data = ne.load_dataset(tmp_path / "data.h5")
    pd.testing.assert_frame_equal(
        data.trials[["given_stimulus", "onset", "session"]].set_axis(log.columns, axis=1), log
    )
    np.testing.assert_array_equal(
        data.responses, ne.Dataset.from_arrays(PIXELS, VALUES, sessions=log.session).responses
    )


def saved_again(picture, scale=1.0, quality=75):
    picture.resize((round(picture.width * scale), round(picture.height * scale))).save(
        file := BytesIO(), "JPEG", quality=quality
    )
    return Image.open(file)


def textures(count):
    rng = np.random.default_rng(0)
    layers = [rng.integers(256, size=(count, side, side, 3), dtype=np.uint8) for side in (5, 24)]
    return [Image.blend(*(Image.fromarray(layer).resize((96, 96)) for layer in pair), 0.3) for pair in zip(*layers)]


@pytest.mark.parametrize(("scale", "quality"), [(1, 90), (0.6, 60), (1.7, 40)])
def test_near_copies_are_refused_across_the_split_and_held_out_together(scale, quality):
    pictures = [*textures(10), *map(Image.fromarray, ne.simulate(10, 1).images)]
    pictures += [saved_again(picture, scale, quality) for picture in pictures]
    with pytest.raises(ValueError, match=r"23 and 3 are one image in both splits.*20 in all"):
        ne.Dataset.from_arrays(pictures, np.arange(40), split=["train"] * 20 + ["test"] * 20)
    groups = ne.Dataset.from_arrays(pictures, np.arange(40)).stimuli.group
    assert groups.nunique() == 20
    assert list(groups[:20]) == list(groups[20:])


def grating(phase=0, angle=0, contrast=0.5, cycles=4, tint=(1, 1, 1), window=np.inf):
    y, x = np.mgrid[-0.5:0.5:96j, -0.5:0.5:96j]
    wave = np.sin(
        2 * np.pi * cycles * (x * np.cos(np.radians(angle)) + y * np.sin(np.radians(angle))) + np.radians(phase)
    )
    wave *= contrast * np.exp(-(x**2 + y**2) / window**2)
    return Image.fromarray(np.uint8(np.rint(127.5 + 127.5 * wave[..., None] * tint)))


def partly_blurred(picture):
    edited = picture.copy()
    edited.paste(picture.filter(ImageFilter.GaussianBlur(2)).crop((30, 30, 50, 50)), (30, 30))
    return edited


SERIES = {
    "phase": lambda: [grating(phase=phase, cycles=cycles) for phase in range(0, 360, 10) for cycles in (1, 4, 30)],
    "angle": lambda: [grating(angle=angle, window=window) for angle in range(0, 60, 2) for window in (0.1, np.inf)],
    "contrast": lambda: [grating(contrast=level, cycles=n) for level in np.linspace(0.02, 1, 50) for n in (2, 12)],
    "pairs": lambda: [grating(angle=angle, contrast=level) for angle in range(0, 180, 30) for level in (0.5, 0.55)],
    "few steps": lambda: [grating(phase=phase, angle=angle) for phase in (0, 4) for angle in (0, 0.5, 60)],
    "colour": lambda: [grating(tint=(red, 1, blue)) for red in (-1, 0, 0.8, 1) for blue in (-1, 0, 0.8, 1)],
    "flat": lambda: [Image.new("L", (32, 32), level) for level in range(100, 140, 2)],
    "noise": lambda: [*map(Image.fromarray, np.uint8(np.random.default_rng(0).normal(128, 9, (30, 96, 96))))],
    "edits": lambda: [*textures(10), *map(partly_blurred, textures(10))],
}


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize("store", [lambda picture: picture, saved_again], ids=["lossless", "jpeg"])
def test_similar_stimuli_are_no_copies(series, store):
    pictures = [store(picture) for picture in SERIES[series]()]
    assert "group" not in ne.Dataset.from_arrays(pictures, np.arange(len(pictures))).stimuli


def test_real_photographs_are_told_from_their_edits_but_not_from_their_copies(recordings):
    assert "group" not in ne.load_dataset(recordings / "v4" / "210305").stimuli
    photos = [Image.open(path) for path in sorted((recordings / "v4" / "201025" / "images").glob("*.jpg"))[:40]]
    with pytest.raises(ValueError, match="40 in all"):
        ne.Dataset.from_arrays(
            photos + [saved_again(photo, 0.7) for photo in photos], np.arange(80), split=["train"] * 40 + ["test"] * 40
        )


def test_combined_subjects_share_a_resized_test_image():
    pictures, split = textures(8), ["train"] * 7 + ["test"]
    one = ne.Dataset.from_arrays(pictures, np.arange(8), split=split)
    two = ne.Dataset.from_arrays([saved_again(picture, 0.7) for picture in pictures], np.arange(8), split=split[::-1])
    both = ne.combine({"one": one, "two": two})
    assert (len(both.images), list(both.test)) == (8, [0, 7])


def save_deep(values, path):
    if values.ndim == 2:
        return Image.fromarray(values.astype(np.uint16)).save(path)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [
        b"IHDR" + struct.pack(">2I5B", *values.shape[1::-1], 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize(("suffix", "channels"), [("png", 0), ("tiff", 0), ("png", slice(3))])
def test_unused_bits_are_named(tmp_path, bits, suffix, channels):
    for number, pixels in enumerate(PIXELS[:3, ..., channels]):
        save_deep(pixels / 255 * (2**bits - 1), tmp_path / f"{number}.{suffix}")
    with pytest.raises(ValueError, match=rf"0\.{suffix}, use only {bits} bits"):
        ne.Dataset.from_arrays(tmp_path, VALUES[:3])
    for number, pixels in enumerate(PIXELS[1:, ..., channels], 1):
        save_deep(pixels * 257.0, tmp_path / f"{number:x}.{suffix}")
    dark, bright = list(as_images(tmp_path))[:2]
    assert dark.max() <= 2 ** (bits - 8)
    np.testing.assert_array_equal(bright[..., channels], PIXELS[1][..., channels])


def test_a_tiff_of_12_bits_is_read_by_its_own_range(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(
        b"II*\0\x0c\0\0\0\xff\xf5\x55\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    assert as_images(tmp_path)[0][0, :, 0].tolist() == [255, 85]


@pytest.mark.parametrize("header", ["filename", "image_id"])
def test_a_table_is_paired_by_any_column_of_names(tmp_path, header):
    names = [f"pic{number:02}.png" for number in range(12)]
    table = pd.DataFrame(VALUES).assign(**{header: names if header == "filename" else range(12)})[::-1]
    assert_paired(ne.Dataset.from_arrays(write(tmp_path, names), table))
    with pytest.raises(ValueError, match="column run"):
        ne.Dataset.from_arrays(tmp_path, table.assign(run=1))


def test_an_order_that_may_be_mistaken_is_named(tmp_path):
    files = [write(tmp_path, NUMBERED) / name for name in NUMBERED]
    with pytest.warns(UserWarning, match=r"12\.png before 2\.png"):
        ne.Dataset.from_arrays(sorted(files), VALUES)
    with pytest.raises(ValueError, match="may count rows or name images"):
        ne.Dataset.from_arrays(files[::-1], pd.DataFrame(VALUES, range(1, 13)))


def test_a_corpus_in_subfolders_keeps_its_captions_and_categories(tmp_path):
    names = [f"{kind}/{number}.png" for kind in ("cat", "dog") for number in range(6)]
    write(tmp_path / "images", names)
    table = pd.DataFrame({"image": names, "caption": names, "supercategory": [name[:3] for name in names]})[::-1]
    table.to_csv(tmp_path / "captions.csv")
    table.assign(image="images/" + table.image).to_csv(tmp_path / "categories.csv")
    corpus = Corpus.read(tmp_path).without(as_images(PIXELS[:2]), pd.DataFrame({"image": ["a", "b"]}))
    np.testing.assert_array_equal(list(corpus.images), PIXELS[2:])
    assert corpus.images.short_names == names[2:]
    assert (corpus.captions, corpus.categories) == ([[name] for name in names[2:]], ["cat"] * 4 + ["dog"] * 6)
