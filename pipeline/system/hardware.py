"""What this machine has.

GPUs are asked of NVML: precision is part of cache keys, which cannot wait for torch to load, and a process that
has touched CUDA cannot fork workers that use it.
"""

import os
import runpy
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

Precision = Literal["fp32", "bf16"]

_FIRST_BF16_CAPABILITY = 8
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}
_CPU_INFO = Path("/proc/cpuinfo")


def choose_precision(device: str, stored_in_bf16: bool = False) -> Precision:
    """On a CPU, bf16 only where it is native, and for a model that was published in it: others, such as Pythia,
    have activations that it cannot hold."""
    is_on_cpu = device == "cpu" or (device == "auto" and not gpu_memories(device))
    suits_cpu = stored_in_bf16 and is_on_cpu and bool(_BF16_FLAGS & _cpu_words())
    return "bf16" if suits_cpu or has_bf16_gpu(device) else "fp32"


def prefers_onednn() -> bool:
    """MKL, which torch multiplies with by default, takes a slow path on AMD's processors."""
    return "AuthenticAMD" in _cpu_words()


@cache
def _cpu_words() -> frozenset[str]:
    """The processor's maker and its instruction sets."""
    return frozenset(_CPU_INFO.read_text().partition("\n\n")[0].split() if _CPU_INFO.exists() else ())


def has_bf16_gpu(device: str) -> bool:
    return min((gpu.capability for gpu in _gpus(device)), default=0) >= _FIRST_BF16_CAPABILITY


def gpu_memories(device: str) -> tuple[float, ...]:
    """In bytes."""
    return tuple(gpu.memory for gpu in _gpus(device) if gpu.memory)


def visible_gpus(device: str) -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them; none if `device` rules them out or picks one itself."""
    return [gpu.name for gpu in _gpus(device)] if device in ("auto", "cuda") else []


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Gpu(NamedTuple):
    name: str
    capability: int
    memory: int = 0
    """Zero if the driver does not say, as for memory that is shared with the host."""


def _gpus(device: str) -> list[_Gpu]:
    """Those that `device` may use."""
    gpus = installed = _installed_gpus() if device not in ("cpu", "mps") and _torch_has_cuda() else []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        # A MIG slice is not listed, so the first GPU answers for it.
        gpus = [
            gpu._replace(name=name)
            for name in names
            for index, gpu in enumerate(installed)
            if name == str(index) or gpu.name.startswith(name) or (name.startswith("MIG-") and index == 0)
        ]
    chosen = device.partition(":")[2]
    return gpus[int(chosen) : int(chosen) + 1] if chosen else gpus


def _installed_gpus() -> list[_Gpu]:
    import pynvml as nvml

    gpus = []
    with suppress(nvml.NVMLError), ExitStack() as session:  # no driver, no GPUs
        nvml.nvmlInit()
        session.callback(nvml.nvmlShutdown)
        for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
            gpus.append(_Gpu(nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetCudaComputeCapability(handle)[0]))
            with suppress(nvml.NVMLError):
                gpus[-1] = gpus[-1]._replace(memory=nvml.nvmlDeviceGetMemoryInfo(handle).total)
    return gpus


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))
