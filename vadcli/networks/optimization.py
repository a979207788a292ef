"""Optimizers, the learning rate schedule and the training loop, with CUDA graphs on NVIDIA GPUs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from vadcli.networks.devices import prefetch_batches
from vadcli.progress import track_progress

_WARMUP_STEPS = 3
"""Steps before graph capture, in which libraries select kernels and Adam allocates its state."""


def create_adam(
    parameters: Iterable[Tensor], learning_rate: float, weight_decay: float = 0
) -> torch.optim.Adam:
    weights = list(parameters)
    fused = weights[0].device.type in ("cpu", "cuda")
    return torch.optim.Adam(
        weights,
        learning_rate,
        (0.8, 0.99),
        weight_decay=weight_decay,
        fused=fused,
        foreach=not fused,
    )


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()


def iterate_lr_schedule(
    optimizer: torch.optim.Optimizer, step_count: int, description: str = "Training"
) -> Iterator[int]:
    """Yield step indices while the learning rate warms up for 5% and then decays linearly to 0."""
    peak_rates = [group["lr"] * 1 for group in optimizer.param_groups]  # copies a tensor
    for step in track_progress(range(step_count), description, "step"):
        factor = min(20 * (step + 1) / step_count, 1 - step / step_count)
        for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
            if isinstance(peak_rate, Tensor):  # a CUDA graph reads the rate from a fixed address
                torch.mul(peak_rate, factor, out=group["lr"])
            else:
                group["lr"] = peak_rate * factor
        yield step


def minimize_loss(
    compute_loss: Callable[..., Tensor],
    optimizer: torch.optim.Adam,
    batches: Iterable[Sequence[Tensor]],
    step_count: int,
) -> None:
    """Take one optimizer step on `compute_loss(*batch)` for each of the `step_count` batches.

    On CUDA the step is captured as a graph, so all batches must have the same shapes and
    `compute_loss` must not synchronize with the device.
    """
    device = optimizer.param_groups[0]["params"][0].device
    if device.type == "cuda":
        with torch.cuda.device(device):
            _minimize_with_cuda_graph(compute_loss, optimizer, batches, step_count)
        return
    with prefetch_batches(batches, device) as prefetched:
        for _, batch in zip(iterate_lr_schedule(optimizer, step_count), prefetched, strict=True):
            step_optimizer(optimizer, compute_loss(*batch))


def _minimize_with_cuda_graph(
    compute_loss: Callable[..., Tensor],
    optimizer: torch.optim.Adam,
    batches: Iterable[Sequence[Tensor]],
    step_count: int,
) -> None:
    """Capture one step and replay it, which saves hundreds of kernel launches per step."""
    for group in optimizer.param_groups:
        group["lr"] = torch.tensor(group["lr"], device=group["params"][0].device)
    graph, static_inputs = torch.cuda.CUDAGraph(), list[Tensor]()
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # the default stream cannot be captured
        for step, batch in zip(iterate_lr_schedule(optimizer, step_count), batches, strict=True):
            if step < _WARMUP_STEPS:
                step_optimizer(optimizer, compute_loss(*batch))
                continue
            if not static_inputs:
                static_inputs = [values.clone() for values in batch]
                for group in optimizer.param_groups:
                    group["capturable"] = True
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    step_optimizer(optimizer, compute_loss(*static_inputs))
            for static_input, values in zip(static_inputs, batch, strict=True):
                static_input.copy_(values)
            graph.replay()
    torch.cuda.synchronize()
    optimizer.zero_grad()
