from types import SimpleNamespace

import pynvml
import pytest

from tokengraft.pipeline.system import hardware


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def two_gpus(monkeypatch):
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda i: i,
        "nvmlDeviceGetUUID": lambda i: ["GPU-aaaa", "GPU-bbbb", "MIG-cccc", "MIG-dddd"][i],
        "nvmlDeviceGetCudaComputeCapability": lambda i: [(7, 5), (9, 0)][i],
        "nvmlDeviceGetMemoryInfo": lambda i: SimpleNamespace(total=[15, 80, 10, 40][i] * 2**30),
        "nvmlDeviceGetMaxMigDeviceCount": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
    }
    for name, answer in driver.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setattr(hardware, "_cpu_words", frozenset)
    monkeypatch.setattr(hardware, "_torch_has_cuda", lambda: True)


@pytest.mark.parametrize(
    ("device", "visible", "precision", "gibibytes", "names"),
    [
        ("auto", None, "fp32", [15, 80], ["GPU-aaaa", "GPU-bbbb"]),
        ("cuda:1", None, "bf16", [80], []),
        ("auto", "1", "bf16", [80], ["1"]),
        ("cuda:0", "GPU-bb, 0", "bf16", [80], []),
        ("auto", "1,-1,0", "bf16", [80], ["1"]),
        ("auto", "", "fp32", [], []),
        ("auto", "-1", "fp32", [], []),
        ("cpu", "1", "fp32", [], []),
    ],
)
def test_only_the_gpus_in_use_count(two_gpus, monkeypatch, device, visible, precision, gibibytes, names):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.choose_precision(device, stored_in_bf16=True) == precision
    assert [size / 2**30 for size in hardware.gpu_memories(device)] == gibibytes
    assert hardware.visible_gpus(device) == names


def test_no_gpu_rounds_a_model_that_was_not_published_in_bf16(two_gpus):
    assert hardware.choose_precision("cuda:1", stored_in_bf16=False) == "fp32"


def test_indexes_count_from_the_fastest_card_as_cudas_do(two_gpus, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert (hardware.has_bf16_gpu("cuda:0"), hardware.gpu_memories("cuda:1")) == (True, (15 * 2**30,))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert hardware.gpu_memories("auto") == (80 * 2**30,)


@pytest.mark.parametrize(("visible", "gibibytes"), [("MIG-dddd", [40]), ("1", [10]), ("MIG-GPU-bbbb/1/0", [])])
def test_a_mig_instance_is_not_credited_with_its_card(two_gpus, monkeypatch, visible, gibibytes):
    def instance(card, place):
        return {(1, 1): 2, (1, 4): 3}.get((card, place)) or failing(pynvml.NVML_ERROR_NOT_FOUND)()

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda card: 7 * card)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", instance)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [size / 2**30 for size in hardware.gpu_memories("auto")] == gibibytes
    assert hardware.has_bf16_gpu("auto") and hardware.visible_gpus("auto") == [visible]


def test_a_machine_without_the_driver_has_no_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert (hardware.has_bf16_gpu("cuda:1"), hardware.visible_gpus("auto")) == (False, [])


def test_gpus_that_do_not_tell_their_memory_still_count(two_gpus, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert hardware.has_bf16_gpu("cuda:1")
    assert (hardware.gpu_memories("auto"), hardware.visible_gpus("auto")) == ((), ["GPU-aaaa", "GPU-bbbb"])


def test_a_torch_built_without_cuda_has_no_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr(hardware, "_torch_has_cuda", lambda: False)
    assert (hardware.choose_precision("cuda:1", True), hardware.gpu_memories("auto")) == ("fp32", ())


def test_the_build_of_torch_is_read_without_loading_it():
    import torch

    assert hardware._torch_has_cuda() == bool(torch.version.cuda)
