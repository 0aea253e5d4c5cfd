"""Cards that PyTorch lists but cannot use (`fake_cards` stands in for them), float32, and shared cores."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import neural_encoding as ne
from neural_encoding import hardware
from neural_encoding.study import jobs

# The messages are CUDA's and PyTorch's own.
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be..."
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
FULL = "CUDA error: out of memory"
CARDS = """
import torch

def ones(*shape, device="cpu", real=torch.ones, **options):
    if torch.device(device).type != "cuda":
        return real(*shape, device=device, **options)
    if fault := faults[torch.device(device).index or 0]:
        raise RuntimeError(fault)
    return real(*shape, **options)
"""


@pytest.fixture
def fake_cards(monkeypatch, tmp_path):
    """Lists a card for each fault (None for one that works), here and in any Python that a study starts."""

    def install(*faults):
        code = f"faults = {faults!r}{CARDS}"
        exec(code, fake := {})
        monkeypatch.setattr(torch, "ones", fake["ones"])
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(faults))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: OLD_DRIVER not in faults)  # NVML counts it even so
        (tmp_path / "sitecustomize.py").write_text(f"{code}\ntorch.ones = ones")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("fault", [NO_KERNEL, OLD_DRIVER, BUSY, FULL])
def test_a_card_that_cannot_run_is_passed_over_or_refused(fake_cards, cli, folder, tmp_path, fault):
    fake_cards(fault)
    cause = fault.splitlines()[0]
    with pytest.warns(UserWarning, match="Running on cpu") as heard:
        assert hardware.choose_device() == torch.device("cpu")
    assert cause in str(heard[0].message)
    cli("fit", folder, "--model=ridge", "--device=cuda", "--out", tmp_path / "run", fails=cause)


def test_the_first_card_that_works_is_taken(fake_cards, recwarn):
    fake_cards(None, BUSY)
    assert hardware.choose_device() == torch.device("cuda")
    assert not recwarn
    fake_cards(BUSY, None)
    with pytest.warns(UserWarning, match="Running on cuda:1.*busy"):
        assert hardware.choose_device() == torch.device("cuda:1")


def test_a_study_hands_out_only_cards_that_work(fake_cards, monkeypatch, tmp_path):
    fake_cards(None, NO_KERNEL, None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    runner, start = jobs.Local(None, None, tmp_path), jobs._python
    with pytest.warns(UserWarning, match=r"cannot use cuda:1 \(CUDA error: no kernel"):
        assert runner.devices == ["cuda:0", "cuda:2"]
    tell = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"
    (tmp_path / "sitecustomize.py").unlink()
    monkeypatch.setattr(jobs, "_python", lambda _, *others, **streams: start(tell, *others, **streams))
    with runner.submit(["a fit"] * 3, tmp_path):
        list(jobs._wait(runner))
    assert [log.read_text().strip() for log in sorted(tmp_path.glob("*.out"))] == ["4", "7"]


def test_a_study_with_no_card_that_works(fake_cards, monkeypatch):
    fake_cards(OLD_DRIVER, OLD_DRIVER)
    monkeypatch.setattr(jobs, "_faults", lambda devices: map(hardware.device_fault, devices))
    with pytest.warns(UserWarning, match="Running on cpu.*too old"):
        assert jobs.working_devices(None) == ["cpu"]
    for asked in ("cuda", "cuda:1"):
        with pytest.raises(ValueError, match="too old"):
            jobs.working_devices(asked)


def precisions():
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    return [op.fp32_precision for op in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)]


@pytest.fixture
def stored_precisions():
    """PyTorch's settings before inheritance, which it shows only privately."""
    before = torch.backends._get_fp32_precision_state()
    yield torch.backends._get_fp32_precision_state
    torch.backends._set_fp32_precision_state(before)


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
    ],
)
def test_float32_is_float32_and_the_callers_settings_come_back(stored_precisions, choose):
    choose()
    before, matrix = stored_precisions(), torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    with pytest.raises(KeyError), hardware.repeatable(torch.device("cpu")):
        assert set(precisions()) == {"ieee"}
        torch.testing.assert_close(matrix @ matrix, (matrix.double() @ matrix.double()).float(), atol=1e-3, rtol=0)
        raise KeyError
    assert stored_precisions() == before


def test_a_fit_extracts_its_features_without_tf32(small):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, _: seen.update(precisions()) if inputs and len(inputs[0]) > 2 else None
    ):
        ne.fit(small, "ridge", backbone="resnet18", pretrained=False, image_size=32, precision="float32")
    assert seen == {"ieee"}


several_cores = pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="needs two, on Linux")


def printed_by(code, **variables):
    """What `code` prints in a new Python that has no settings of threads but `variables`."""
    plain = {name: value for name, value in os.environ.items() if "THREADS" not in name and "OMP_" not in name}
    return subprocess.check_output([sys.executable, "-c", code], env=plain | variables, text=True).strip()


@several_cores
@pytest.mark.parametrize(
    ("imports", "variables", "expected"),
    [
        ("neural_encoding, numpy", {}, "{1}"),
        ("numpy, torch, neural_encoding, scipy.linalg", {}, "{1}"),
        ("numpy, neural_encoding", {"OMP_NUM_THREADS": "2"}, "{2}"),
        ("numpy, neural_encoding", {"OPENBLAS_NUM_THREADS": "2"}, "{2}"),
        ("neural_encoding, numpy", {"OMP_NUM_THREADS": "2", "NEURAL_ENCODING_SET_THREADS": "2"}, "{1}"),
    ],
)
def test_a_job_keeps_to_its_cores_unless_the_user_chose(imports, variables, expected):
    code = f"import {imports}, threadpoolctl; print({{p['num_threads'] for p in threadpoolctl.threadpool_info()}})"
    assert printed_by(code, SLURM_CPUS_PER_TASK="1", **variables) == expected


CROWDED = """
import os, resource, time, torch
from neural_encoding.hardware import choose_device

def n_sleeps():
    before, ones = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw, torch.ones(2**17)
    for _ in range(100):
        ones += 1
        sum(range(10_000))  # a pause that a spinning thread sits out
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

torch.set_num_threads(2)
choose_device("cpu")
n_sleeps()
for thread in os.listdir("/proc/self/task"):  # one core for both, as if other work had taken the rest
    os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
print(any(n_sleeps() >= 90 for _ in range(3)))
"""


@several_cores
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs the scheduler's statistics")
@pytest.mark.parametrize(("variables", "sleeps"), [({}, "True"), ({"GOMP_SPINCOUNT": "INFINITE"}, "False")])
def test_threads_that_lack_cores_sleep_unless_the_user_chose(variables, sleeps):
    assert printed_by(CROWDED, **variables) == sleeps
