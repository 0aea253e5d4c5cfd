"""Start a real one-node Slurm, run a small study on it, kill the study midway, and finish it. Then split a fit.

    apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
    sudo .venv/bin/python scripts/slurm_study.py

The cluster lives in a temporary folder and in namespaces of its own. Its only network is a private loopback, it touches
no Slurm that the machine may already run, and the kernel ends all its processes when this script ends.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PROGRAMS = ("unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch")
UNSHARE = ("unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child")

SLURM_CONF = """
ClusterName=one-node
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=0
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes=localhost Default=YES State=UP
"""

STUDY = """
datasets = ["simulated.h5"]
models = ["atten-rf", "ridge"]

[settings]
backbone = "resnet18"
pretrained = false
image_size = 32
width = 16
max_words = 8
tune = false
epochs = 60
patience = 60

[slurm]
partition = "main"
time = 10
"""


SPLIT_STUDY = """
datasets = ["simulated.h5"]
split = 2
variants.mine = { model = "rf-ridge", features = { maps = "maps.npy" } }
slurm = { partition = "main", time = 10 }
"""


def what_is_missing() -> str | None:
    """Why this machine cannot run the script, if it cannot."""
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"needs {', '.join(absent)}"
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        return "needs root, and the right to make namespaces"
    return None


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_for(condition: Callable[[], object], what: str, seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}")
        time.sleep(0.1)


@contextmanager
def one_node_slurm(folder: Path) -> Iterator[None]:
    """Slurm's commands reach a cluster in `folder` while this block runs."""
    subprocess.run(["hostname", "localhost"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With 127.0.0.1 as its only address, glibc resolves no name for Slurm.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    daemons = [
        ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge],
        ["slurmctld", "-D"],
        ["slurmd", "-D"],
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))
        for command in daemons:
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.kill)
            wait_for((folder / "munge.socket").exists, "munged", 60)
        try:
            wait_for(lambda: output_of("sinfo", "--noheader", "--format=%t") == "idle", "an idle node", 60)
        except TimeoutError:
            sys.exit(f"Slurm did not start:\n{(folder / 'daemons.log').read_text()}")
        yield


def kill_and_finish(folder: Path) -> None:
    from neural_encoding.data.simulation import simulate
    from neural_encoding.study.running import run_study

    config, out = folder / "study.toml", folder / """it's "on" Slurm %j""" / "100%"
    simulate(60, 2, image_size=32).save(folder / "simulated.h5")
    config.write_text(STUDY)
    with subprocess.Popen([sys.executable, "-m", "neural_encoding", "study", config, "--out", out]) as study:
        wait_for(lambda: study.poll() is not None or any(out.glob("runs/*/*/checkpoint.safetensors")), "an epoch")
        study.kill()
    # submitit sits out the TERM of a plain scancel, long enough for so small a fit to finish.
    running = output_of("squeue", "--noheader", "--array", "--states=RUNNING", "--format=%i").split()
    subprocess.run(["scancel", "--full", "--signal=USR1", *running], check=True)
    subprocess.run(["scancel", "--quiet", *running], check=False)
    n_queued = len(output_of("squeue", "--noheader", "--array", "--states=PENDING").splitlines())
    print(f"Killed the study and its running job, and left {n_queued} in the queue", flush=True)

    fits = run_study(config, out)
    n_jobs = len(output_of("squeue", "--noheader", "--array", "--states=all").splitlines())
    print(f"The second call finished {sum(fits.status == 'done')} of {len(fits)} fits; Slurm ran {n_jobs} jobs in all")

    run_study(config, folder / "undisturbed", local=True)
    tables = sorted((folder / "undisturbed").glob("*.csv"))
    different = [table.name for table in tables if table.read_bytes() != (out / table.name).read_bytes()]
    if different or set(fits.status) != {"done"}:
        sys.exit(f"Tables that differ from a local study's: {different}\n{fits[['model', 'error']].to_string()}")
    if leftovers := [*folder.rglob("*.pkl"), *folder.glob(".neural-encoding-*")]:
        sys.exit(f"The jobs left {leftovers[0]} behind")
    print(f"All {len(tables)} tables equal those of an undisturbed local study")


def split_a_fit(folder: Path) -> None:
    import numpy as np

    import neural_encoding as ne

    data = ne.load_dataset(folder / "simulated.h5")
    np.save(folder / "maps.npy", data.images.resized(4))
    (folder / "split.toml").write_text(SPLIT_STUDY)
    before = len(output_of("squeue", "--noheader", "--array", "--states=all").splitlines())
    [run] = ne.run_study(folder / "split.toml", folder / "split").folder
    n_jobs = len(output_of("squeue", "--noheader", "--array", "--states=all").splitlines()) - before
    if failures := [note.read_text() for note in (folder / "split").rglob("*.error")]:
        sys.exit(f"A job failed: {failures[0]}")
    whole = ne.fit(data, "rf-ridge", features={"maps": folder / "maps.npy"}).run
    np.testing.assert_allclose(ne.read_run(folder / "split" / run).predictions, whole.predictions, atol=3e-3)
    print(f"A fit in {n_jobs} jobs predicts as a whole one does")


def main() -> None:
    if os.getpid() == 1 and len(sys.argv) == 2:  # the second start, inside the namespaces
        with one_node_slurm(folder := Path(sys.argv[1])):
            kill_and_finish(folder)
            split_a_fit(folder)
    elif missing := what_is_missing():
        sys.exit(f"This script {missing}")
    else:
        with TemporaryDirectory(prefix="slurm-") as scratch:
            environment = {"NEURAL_ENCODING_CACHE": f"{scratch}/cache", "OMP_NUM_THREADS": "1"}
            inside = subprocess.run([*UNSHARE, sys.executable, __file__, scratch], env=os.environ | environment)
        sys.exit(inside.returncode)


if __name__ == "__main__":
    main()
