import os
import sys

import pytest

from tokengraft.pipeline import hardware

NVIDIA_SMI = """
import sys
gpus = [
    {"index": "0", "uuid": "GPU-aaaa", "name": "Tesla T4", "compute_cap": "7.5", "memory.total": "15360"},
    {"index": "1", "uuid": "GPU-bbbb", "name": "NVIDIA H100", "compute_cap": "9.0", "memory.total": "81920"},
]
for gpu in gpus:
    print(", ".join(gpu[field] for field in sys.argv[1].partition("=")[2].split(",")))
"""


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!{sys.executable}{NVIDIA_SMI}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_torch_has_cuda", lambda: True)


@pytest.mark.parametrize(
    ("device", "visible", "precision", "gibibytes", "names"),
    [
        ("auto", None, "fp32", [15, 80], ["GPU-aaaa", "GPU-bbbb"]),
        ("cuda:1", None, "bf16", [80], []),
        ("auto", "1", "bf16", [80], ["1"]),
        ("cuda:0", "GPU-bb, 0", "bf16", [80], []),
        ("cuda", "MIG-cccc", "fp32", [15], ["MIG-cccc"]),
        ("auto", "", "fp32", [], []),
        ("auto", "-1", "fp32", [], []),
        ("cpu", "1", "fp32", [], []),
    ],
)
def test_only_the_gpus_in_use_count(two_gpus, monkeypatch, device, visible, precision, gibibytes, names):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.choose_precision(device) == precision
    assert [size / 2**30 for size in hardware.gpu_memories(device)] == gibibytes
    assert hardware.visible_gpus(device) == names


def test_a_torch_built_without_cuda_has_no_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr(hardware, "_torch_has_cuda", lambda: False)
    assert (hardware.choose_precision("cuda:1"), hardware.gpu_memories("auto")) == ("fp32", ())


def test_the_build_of_torch_is_read_without_loading_it():
    import torch

    assert hardware._torch_has_cuda() == bool(torch.version.cuda)
