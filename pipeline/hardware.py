"""What this machine has. Precision is part of cache keys, so this must not import torch."""

import os
import shutil
import subprocess
from typing import Literal

Precision = Literal["fp32", "bf16"]


def choose_precision(device: str) -> Precision:
    return "bf16" if has_bf16_gpu(device) else "fp32"


def has_bf16_gpu(device: str) -> bool:
    if device in ("cpu", "mps") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    major = subprocess.run(query, capture_output=True, text=True).stdout.partition(".")[0]
    return major.isdigit() and int(major) >= 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus(device: str) -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them; none if `device` rules them out or picks one itself."""
    if device not in ("auto", "cuda") or not shutil.which("nvidia-smi"):
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.split(",") if name not in ("", "-1")]
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return listed.stdout.split() if listed.returncode == 0 else []
