"""Cards that PyTorch lists but cannot use, and float32. No card is needed: `fake_cards` stands in for them."""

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
