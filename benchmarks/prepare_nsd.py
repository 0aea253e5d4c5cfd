"""`prepare nsd` on simulated sessions of real size, beside a loop over nibabel's `get_fdata`.

Sessions are 81 x 104 x 83 x 750, images 425 x 425, and the seven ROIs have subject 1's sizes. The loop only reads the
ROIs' voxels. `prepare` also z-scores, averages, scores and selects them, and writes the file with all its images.
All sessions are links to one file, so both sides read from the page cache. 37 sessions need 13 GB of disk.
"""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import nibabel
import numpy as np
import typer
from measuring import isolated, seconds, show
from numpy.typing import NDArray
from scipy.io import savemat

from neural_encoding.data.nsd import BRICK, DESIGN, SubjectFiles, read_nsd
from neural_encoding.data.regions import NSD_ROIS

SHAPE, TRIALS, IMAGES = (81, 104, 83), 750, 10_000
ROI_SIZES = {"OFA": 355, "FFA": 794, "OWFA": 464, "VWFA": 1083, "OPA": 1611, "EBA": 2971, "FBA": 826}


def placed(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_rois(files: SubjectFiles, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Each ROI is a ball in the back of the brain. Returns their union."""
    volumes = {NSD_ROIS[roi][0]: np.zeros(SHAPE, np.float32) for roi in ROI_SIZES}
    grid, union = np.indices(SHAPE).reshape(3, -1).T, np.zeros(SHAPE, bool)
    for roi, size in ROI_SIZES.items():
        distances = np.linalg.norm(grid - rng.uniform([25, 20, 30], [55, 40, 50]), axis=1)
        ball = np.argsort(np.where(union.ravel(), np.inf, distances))[:size]
        collection, labels = NSD_ROIS[roi]
        volumes[collection].flat[ball], union.flat[ball] = labels[0], True
    for collection, volume in volumes.items():
        nibabel.Nifti1Image(volume, np.eye(4)).to_filename(placed(files.labels(collection)[0]))
    return union


def write_subject(files: SubjectFiles, sessions: int, hdf5: bool) -> NDArray[np.bool_]:
    rng = np.random.default_rng(0)
    order = rng.permutation(np.tile(np.arange(IMAGES), 3))
    images = np.tile(np.arange(1, IMAGES + 1), (8, 1))
    savemat(
        placed(files.root / DESIGN), {"masterordering": order + 1, "subjectim": images, "sharedix": images[0, :1000]}
    )
    with h5py.File(placed(files.root / BRICK), "w") as file:
        brick, picture = (
            file.create_dataset("imgBrick", (IMAGES, 425, 425, 3), "u1"),
            rng.integers(256, size=(425, 425, 3), dtype="u1"),
        )
        for row in np.unique(order[: sessions * TRIALS]):
            brick[row] = picture
    # Noise in an ellipsoid and zeros round it, as outside NSD's brain mask.
    brain = np.linalg.norm(np.indices(SHAPE).T / SHAPE - 0.5, axis=-1) < 0.48
    betas = np.zeros((TRIALS, *brain.shape), np.int16)
    for volume in betas:
        volume[brain] = 500 * rng.standard_normal(brain.sum(), np.float32)
    nibabel.Nifti1Image(betas.T, np.eye(4)).to_filename(placed(files.betas(1)[0]))
    if hdf5:
        with h5py.File(files.betas(1, ".later")[0], "w") as file:
            stored = file.create_dataset("betas", betas.shape, "i2", chunks=(TRIALS, 1, 1, 1))
            for z in range(SHAPE[2]):
                stored[:, z] = betas[:, z]
    for session in range(2, sessions + 1):
        files.betas(session)[0].hardlink_to(files.betas(1)[0])
    return write_rois(files, rng)


def time_loop(files: SubjectFiles, sessions: int, mask: NDArray[np.bool_]) -> tuple[float, float]:
    """Seconds by the clock, and of CPU."""
    images = (nibabel.Nifti1Image.from_filename(files.betas(session)[0]) for session in range(1, sessions + 1))
    started = time.process_time()
    return seconds(
        lambda: [image.get_fdata(caching="unchanged")[mask] for image in images]
    ), time.process_time() - started


def time_prepare(root: Path) -> tuple[float, float]:
    started = time.process_time()
    elapsed = seconds(lambda: read_nsd(root).select_stable("auto").save(root / "data.h5"))
    cpu = time.process_time() - started
    (root / "data.h5").unlink()
    return elapsed, cpu


def main(sessions: int = 37, loop_sessions: int = 4, hdf5: bool = True) -> None:
    """The loop reads only --loop-sessions of them, and its time is scaled up."""
    os.environ["NEURAL_ENCODING_QUIET"] = "1"
    with TemporaryDirectory() as folder:
        files, looped = SubjectFiles(Path(folder), 1, "func1pt8mm"), min(loop_sessions, sessions)
        mask, _ = isolated(write_subject, files, sessions, hdf5)
        times, memory = isolated(time_loop, files, looped, mask)
        label = "get_fdata loop" + f", scaled up from {looped} sessions" * (looped != sessions)
        results = {label: (tuple(value * sessions / looped for value in times), memory)}
        results["prepare, NIfTI"] = isolated(time_prepare, files.root)
        if hdf5:
            for session in range(1, sessions + 1):
                files.betas(session, ".hdf5")[0].hardlink_to(files.betas(1, ".later")[0])
            results["prepare, HDF5"] = isolated(time_prepare, files.root)
    rows = [
        {"reader": name, "seconds": elapsed, "ratio": results[label][0][0] / elapsed, "CPU seconds": cpu, "GB": peak}
        for name, ((elapsed, cpu), peak) in results.items()
    ]
    show(f"{sessions} simulated sessions, {os.cpu_count()} cores", rows)


if __name__ == "__main__":
    typer.run(main)
