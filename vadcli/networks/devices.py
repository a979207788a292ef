"""Select compute devices, and the batch size, precision and memory format for each.

Functions import torch when they need it, because scoring on a CPU does not.
"""

import ctypes
import logging
import re
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vadcli.errors import UsageError, VadError
from vadcli.video.prefetch import prefetch

if TYPE_CHECKING:
    import torch

type Device = str | torch.device
log = logging.getLogger(__name__)
_worker_devices: dict[str, str] = {}


def find_devices(name: str) -> list[str]:
    """Resolve a --device value. `auto` gives all CUDA GPUs, else MPS, else the CPU."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UsageError(f"--device must be auto, cpu, mps, cuda or cuda:N, not {name}")
    gpus, mps, diagnosis = [], [], ""
    if name != "cpu" and ("torch" in sys.modules or _has_gpu_driver()):
        import torch

        mps = ["mps"] if torch.backends.mps.is_available() else []
        if name != "mps" and not (gpus := _find_usable_gpus()):
            diagnosis = _diagnose_unused_gpu()
    devices_by_name = {"auto": gpus or mps or ["cpu"], "cpu": ["cpu"], "cuda": gpus, "mps": mps}
    devices = devices_by_name.get(name, [gpu for gpu in gpus if gpu == name])
    if not devices:
        raise VadError(
            f"--device {name}: this PyTorch finds no such GPU{diagnosis}; use --device auto"
        )
    log.info("Device: %s%s", ", ".join(devices), diagnosis)
    return devices


def get_worker_device(name: str, index: int) -> str:
    """Return the device of this process, which the `index` of its first task selects.

    The choice is cached, because each CUDA context costs memory.
    """
    if name not in _worker_devices:
        devices = find_devices(name)
        _worker_devices[name] = devices[index % len(devices)]
    return _worker_devices[name]


@contextmanager
def wrap_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the CUDA runtime and MPS raise no specific class
        if "out of memory" not in str(error):
            raise
        raise VadError(
            "the GPU is out of memory; end other programs on it, or use fewer --workers "
            "or --device cpu"
        ) from error


def _has_gpu_driver() -> bool:
    """Return whether Metal, ROCm or CUDA is installed, without importing torch."""
    with suppress(OSError):
        return bool(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    return sys.platform == "darwin" or Path("/dev/kfd").exists()


def _find_usable_gpus() -> list[str]:
    """Exclude the GPUs in `device_count` that the driver or this PyTorch build cannot run."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # `_diagnose_unused_gpu` summarizes them
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [f"cuda:{index}" for index in range(count) if _has_kernels(index)]


def _has_kernels(index: int) -> bool:
    """Binary code (sm) runs within its major version, and PTX (compute) on all later GPUs."""
    import torch

    capability = torch.cuda.get_device_capability(index)
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not architectures or any(
        (int(major), int(minor)) <= capability
        and (code_type == "compute" or int(major) == capability[0])
        for code_type, major, minor in architectures
    )


def _diagnose_unused_gpu() -> str:
    """Return a message suffix that explains why an installed NVIDIA GPU is unused, or ""."""
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return " (this PyTorch was built without CUDA)" if shutil.which("nvidia-smi") else ""
    if torch.cuda.device_count():
        return " (the NVIDIA card or its driver does not suit this PyTorch)"
    return ""


def scale_batch_size(cpu_batch_size: int, device: Device) -> int:
    """A CPU is fastest on batches that fit its cache, and a GPU on few, large batches."""
    return cpu_batch_size if str(device) == "cpu" else 12 * cpu_batch_size


def to_device(values: "torch.Tensor", device: Device) -> "torch.Tensor":
    """Copy through pinned memory, so that the transfer overlaps with preparing the next batch."""
    if str(device).startswith("cuda"):
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def enable_mixed_precision(device: "torch.device") -> "torch.autocast":
    """Autocast to bfloat16 on GPUs that support it, which speeds up convolutions over images."""
    import torch

    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda" if enabled else "cpu", torch.bfloat16, enabled=enabled)


def get_memory_format(device: "torch.device") -> "torch.memory_format":
    """Return channels-last, except on MPS, where it crashes batch norm and pooling gradients."""
    import torch

    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def to_memory_format(images: "torch.Tensor") -> "torch.Tensor":
    return images.contiguous(memory_format=get_memory_format(images.device))


def prefetch_batches[T](
    batches: Iterable[T], device: "torch.device"
) -> AbstractContextManager[Iterable[T]]:
    """Produce `batches` in a second thread, except on MPS, which aborts if two threads use it."""
    return nullcontext(batches) if device.type == "mps" else prefetch(batches, 4)
