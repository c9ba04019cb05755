"""Cores, memory and GPUs: what a task requires, what this machine has, and the user's choice."""

import contextlib
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from oofkit.errors import OofkitError, make_unknown_name_error
from oofkit.hashing import compute_digest

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Resources:
    """A task's requirement or a backend's capacity."""

    cores: int = 1
    memory_bytes: float = 0
    gpus: int = 0


def count_cores() -> int:
    """Count the cores within the container quota, the affinity mask and LOKY_MAX_CPU_COUNT."""
    from loky import cpu_count

    return int(cpu_count())


def get_available_memory(cgroup_directory: Path = CGROUP_DIRECTORY) -> int:
    """Return the available memory in bytes, within the container's limit."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            cgroup_limit = int((cgroup_directory / name).read_text())
            limits.append(cgroup_limit - psutil.Process().memory_info().rss)
    return int(min(limits))


def list_gpu_ids() -> list[str]:
    """List the visible NVIDIA GPUs, as values for CUDA_VISIBLE_DEVICES."""
    if not shutil.which("nvidia-smi"):
        return []
    output = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout
    gpu_count = sum(line.startswith(b"GPU") for line in output.splitlines())
    if not gpu_count or GPU_VARIABLE not in os.environ:
        return [str(index) for index in range(gpu_count)]
    # CUDA ignores every entry from the first invalid one on.
    entries = (entry.strip() for entry in os.environ[GPU_VARIABLE].split(","))
    return list(takewhile(lambda entry: entry not in ("", "-1"), entries))


def get_gpu_key() -> str:
    """Return a key that is equal in all processes whose default device is the same GPU."""
    return compute_digest(platform.node(), os.environ.get(GPU_VARIABLE, "0").partition(",")[0])


@dataclass(frozen=True)
class ComputeConfig:
    """Where models are fitted.

    Attributes
    ----------
    device : {"cpu", "cuda"}
        With "cuda", models that support an NVIDIA GPU use it.
    cluster : str or None
        Address of a Dask scheduler, or None for processes on this machine.
    """

    device: str = "cpu"
    cluster: str | None = None

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            raise make_unknown_name_error("device", self.device, DEVICES)
        if self.device == "cuda" and not self.cluster and not list_gpu_ids():
            raise OofkitError(
                "No NVIDIA GPU is visible here. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
                "or omit --device cuda."
            )
