"""The machine and the process: cores, devices, libraries and the parent's life.

GPUs are asked of NVML: precision is part of cache keys, which cannot wait for torch to load.
"""

import os
import runpy
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

Precision = Literal["fp32", "bf16"]

_FIRST_BF16_CAPABILITY = 8
_BF16_FLAGS = {"avx512_bf16", "amx_bf16"}
_CPU_INFO = Path("/proc/cpuinfo")
PARENT_VARIABLE = "TOKENGRAFT_PARENT"
_POLL_SECONDS = 0.25
# No progress bars or advice on the terminal, and large memory pages.
_LIBRARY_SETTINGS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # torch then faults a large tensor in with far fewer pages, which saves a tenth or more of a CPU's time.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def choose_precision(device: str, stored_in_bf16: bool = False) -> Precision:
    """bf16 only where it is native, and for a model that was published in it: others, such as Pythia, have
    activations that it cannot hold."""
    is_on_cpu = device == "cpu" or (device == "auto" and not _gpus(device))
    is_native = bool(_BF16_FLAGS & _cpu_words()) if is_on_cpu else has_bf16_gpu(device)
    return "bf16" if stored_in_bf16 and is_native else "fp32"


def prefers_onednn() -> bool:
    """MKL, which torch multiplies with by default, takes a slow path on AMD's processors."""
    return "AuthenticAMD" in _cpu_words()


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


def configure_libraries() -> None:
    """Call it before they are imported. What the user has set stays."""
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)


def die_with_parent() -> None:
    """Ends a worker when the command is killed. Under a cluster's launcher the variable is unset, and it does this."""
    if PARENT_VARIABLE in os.environ:
        threading.Thread(target=_watch, args=(int(os.environ[PARENT_VARIABLE]),), daemon=True).start()


class _Gpu(NamedTuple):
    name: str
    capability: int
    memory: int = 0
    """Zero if the driver does not say, as for memory that is shared with the host."""
    slices: tuple[tuple[str, int], ...] = ()
    """The name and memory of each MIG instance, if the card is divided."""


def _gpus(device: str) -> list[_Gpu]:
    """Those that `device` may use, as CUDA numbers them."""
    cards = _installed_gpus() if device not in ("cpu", "mps") and _torch_has_cuda() else []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(card.name for card in cards))
    # CUDA reads no further than a name that it does not know.
    gpus = list(filter(None, takewhile(bool, (_named(name.strip(), cards) for name in listed.split(",")))))
    chosen = device.partition(":")[2]
    return gpus[int(chosen) : int(chosen) + 1] if chosen else gpus


def _named(name: str, cards: list[_Gpu]) -> _Gpu | None:
    """By its index or the start of its UUID. Of a divided card, a process gets only the first instance."""
    for index, card in enumerate(cards if name else ()):
        if name == str(index) or card.name.startswith(name):
            return _Gpu(name, card.capability, card.slices[0][1] if card.slices else card.memory)
        for uuid, memory in card.slices:
            if uuid.startswith(name):
                return _Gpu(name, card.capability, memory)
    # An instance that the driver does not list, or that has a name of the older form.
    return _Gpu(name, max(card.capability for card in cards)) if cards and name.startswith("MIG-") else None


def _installed_gpus() -> list[_Gpu]:
    """NVML lists them by bus, and CUDA by default with the fastest first, which is taken to be the newest."""
    import pynvml as nvml

    def memory(handle: Any) -> int:
        with suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetMemoryInfo(handle).total
        return 0

    def instances(handle: Any) -> Iterator[Any]:
        with suppress(nvml.NVMLError):  # a card without MIG
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(nvml.NVMLError):  # a place with no instance in it
                    yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)

    speeds = {}
    with suppress(nvml.NVMLError), ExitStack() as session:  # no driver, no GPUs
        nvml.nvmlInit()
        session.callback(nvml.nvmlShutdown)
        for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            slices = tuple((nvml.nvmlDeviceGetUUID(part), memory(part)) for part in instances(handle))
            card = _Gpu(nvml.nvmlDeviceGetUUID(handle), major, memory(handle), slices)
            speeds[card] = major, minor, card.memory
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return list(speeds)
    return sorted(speeds, key=speeds.__getitem__, reverse=True)


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))


def _watch(pid: int) -> None:
    try:
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    finally:
        os._exit(1)


@cache
def _cpu_words() -> frozenset[str]:
    """The processor's maker and its instruction sets."""
    return frozenset(_CPU_INFO.read_text().partition("\n\n")[0].split() if _CPU_INFO.exists() else ())
