"""Whether torch can compute on this machine's GPUs. Run as a script, it prints the answer as JSON.

Counting GPUs is not enough: torch also counts those that the driver cannot start, and those that it has no
kernels for. The check initialises CUDA, so a notebook runs it in another process.
"""

import json
import re


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Machine code ("sm_80") runs within one major version; PTX ("compute_80") runs on any later GPU."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def check() -> tuple[int, str | None]:
    """The number of GPUs that torch can use, and why that is 0 if it can see some."""
    import torch

    if not (count := torch.cuda.device_count()):
        return 0, None
    try:
        one_of_each_kind = {torch.cuda.get_device_capability(index): index for index in range(count)}
        for capability, index in one_of_each_kind.items():
            if torch.version.cuda and not has_kernels(capability, torch.cuda.get_arch_list()):
                return 0, (
                    f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
                    f"(compute capability {capability[0]}.{capability[1]})"
                )
            torch.ones(1, device=index).item()
    except RuntimeError as error:
        return 0, f"CUDA cannot start: {str(error).splitlines()[0].rstrip('.')}"
    return count, None


if __name__ == "__main__":
    print(json.dumps(check()))
