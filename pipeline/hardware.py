"""What this machine has.

GPUs are asked of nvidia-smi: precision is part of cache keys, which cannot wait for torch to load, and a process that
has touched CUDA cannot fork workers that use it.
"""

import os
import runpy
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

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
    majors = [capability.partition(".")[0] for _, capability in _ask_gpus(device, "compute_cap")]
    return bool(majors) and all(major.isdigit() and int(major) >= _FIRST_BF16_CAPABILITY for major in majors)


def gpu_memories(device: str) -> tuple[float, ...]:
    """In bytes."""
    return tuple(int(size) * 2**20 for _, size in _ask_gpus(device, "memory.total") if size.isdigit())


def visible_gpus(device: str) -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them; none if `device` rules them out or picks one itself."""
    return [name for name, _ in _ask_gpus(device, "name")] if device in ("auto", "cuda") else []


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ask_gpus(device: str, field: str) -> list[tuple[str, str]]:
    """The name and this field of each GPU that `device` may use."""
    if device in ("cpu", "mps") or not shutil.which("nvidia-smi") or not _torch_has_cuda():
        return []
    query = ["nvidia-smi", f"--query-gpu=index,uuid,{field}", "--format=csv,noheader,nounits"]
    lines = [line.split(", ", 2) for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines()]
    listed = [line for line in lines if len(line) == 3]
    gpus = [(uuid, value) for _, uuid, value in listed]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        # nvidia-smi does not list a MIG slice here, so the first GPU answers for it.
        gpus = [
            (name, value)
            for name in names
            for index, uuid, value in listed
            if name == index or uuid.startswith(name) or (name.startswith("MIG-") and index == listed[0][0])
        ]
    chosen = device.partition(":")[2]
    return gpus[int(chosen) : int(chosen) + 1] if chosen else gpus


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))
