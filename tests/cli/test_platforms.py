"""Platform-specific behavior. Absent hardware is mocked."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from tests.helpers import SAMPLE_MODEL_PATH, VAD_COMMAND, get_sample_path
from vadcli.api.train import seed_random_state
from vadcli.cli import cli, main
from vadcli.networks.devices import find_devices, get_memory_format, prefetch_batches


@pytest.mark.parametrize(
    ("driver_works", "capability", "expected_device"),
    [
        (True, (8, 9), "cuda:0"),
        (True, (12, 0), "cuda:0"),
        (False, (8, 9), "cpu (the NVIDIA card or its driver does not suit this PyTorch)"),
        (True, (6, 1), "cpu (the NVIDIA card or its driver does not suit this PyTorch)"),
    ],
)
def test_auto_device_selects_only_a_supported_gpu(
    monkeypatch, caplog, driver_works, capability, expected_device
):
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: driver_works)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_86", "compute_90"])
    caplog.set_level("INFO", "vadcli")
    assert find_devices("auto") == expected_device.split()[:1]
    assert caplog.messages == [f"Device: {expected_device}"]


def test_cpu_is_used_without_initializing_cuda(monkeypatch):
    init_calls = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    for name in ("torch.cuda._lazy_init", "torch.cuda.random._lazy_init"):
        monkeypatch.setattr(name, lambda: init_calls.append(True))
    with seed_random_state(1):
        assert find_devices("cpu") == ["cpu"]
    assert not init_calls


def test_mps_uses_one_thread_and_contiguous_layout():
    mps = torch.device("mps")
    with prefetch_batches((threading.current_thread() for _ in range(1)), mps) as threads:
        assert list(threads) == [threading.current_thread()]
    assert get_memory_format(mps) == torch.contiguous_format


def test_output_is_utf8_under_a_code_page():
    shutil.copy(get_sample_path("quiet"), "двор.mp4")
    command = [
        *VAD_COMMAND,
        "score",
        "двор.mp4",
        "--model",
        SAMPLE_MODEL_PATH,
        "--no-overlay",
        "--device",
        "cpu",
    ]
    code_page = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(command, capture_output=True, env=code_page, check=True)
    assert result.stdout.decode().splitlines()[:2] == ["Device: cpu", "двор: no events"]


def test_windows_expands_wildcards_but_no_variables(monkeypatch):
    Path("a.mp4").touch()
    parsed, address = [], "rtsp://me:$PATH%PATH%$$@cam/a?b"
    monkeypatch.setattr("sys.platform", "win32")
    monkeypatch.setattr("sys.argv", ["vad", "*.mp4", address])
    monkeypatch.setattr("vadcli.cli.gc.set_threshold", lambda _: None)
    monkeypatch.setattr(cli, "main", lambda arguments, _: parsed.extend(arguments))
    main()
    assert parsed == ["a.mp4", address]


@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "watch a {}",
        "watch a --threshold {}",
        "watch a --padding={}",
        "watch a --model {}",
        "score a --device {}",
        "report {}",
    ],
)
def test_no_message_quotes_a_password(vad, line):
    arguments = line.format("rtsp://me:S3\\CRET@cam/a").split()
    status = 1 if "--model" in line or "report" in line else 2
    message = vad(*arguments, status=status).output
    assert "CRET" not in message
    assert "cam/a" in message
