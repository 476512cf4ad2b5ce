"""What a rank's GPU can do: its memory, its number formats, and its speed at matrix products."""

from dataclasses import dataclass

import torch

from hpcai_kit.measure.clock import Clock

_LONG_ENOUGH = 0.02  # seconds; a shorter product times the launch of the kernel as well
_WIDTHS = (512, 1024, 2048, 4096, 8192)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    half: str  # the 16-bit precision to use: "bf16" or "fp16"
    tf32: bool  # whether it has TF32 tensor cores
    fp32_flops: float  # per second
    half_flops: float


def half_precision(device: torch.device) -> str:
    """bf16, except on GPUs before Ampere. There torch emulates it, with more time and memory than fp32."""
    return "fp16" if device.type == "cuda" and not torch.cuda.is_bf16_supported(False) else "bf16"


def has_tf32(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def inspect_gpu() -> Gpu:
    """Measure the current GPU, in less than a second. This turns TF32 off, so give it a rank of its own."""
    device = torch.device("cuda", torch.cuda.current_device())
    properties, half = torch.cuda.get_device_properties(device), half_precision(device)
    torch.set_float32_matmul_precision("highest")
    return Gpu(
        properties.name,
        properties.total_memory,
        half,
        has_tf32(device),
        fp32_flops=_flops(device, torch.float32),
        half_flops=_flops(device, torch.bfloat16 if half == "bf16" else torch.float16),
    )


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    clock = Clock(device)

    def seconds(matrix: torch.Tensor) -> float:
        start = clock.now()
        matrix @ matrix
        return clock.seconds(start, clock.now())

    for width in _WIDTHS:
        matrix = torch.randn(width, width, device=device, dtype=dtype)
        if (best := min(seconds(matrix) for _ in range(4))) > _LONG_ENOUGH:
            break
    return 2 * width**3 / best
