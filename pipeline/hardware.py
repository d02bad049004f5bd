"""What precision this machine is fast at. Precision is part of cache keys, so this must not import torch."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Literal

Precision = Literal["fp32", "bf16"]


def choose_precision(device: str) -> Precision:
    return "bf16" if has_bf16_gpu(device) or (device in ("auto", "cpu") and _has_bf16_cpu()) else "fp32"


def has_bf16_gpu(device: str) -> bool:
    if device in ("cpu", "mps") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    major = subprocess.run(query, capture_output=True, text=True).stdout.partition(".")[0]
    return major.isdigit() and int(major) >= 8


def _has_bf16_cpu() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as description:
            return "avx512_bf16" in description.read(8192)
    except OSError:
        return False
