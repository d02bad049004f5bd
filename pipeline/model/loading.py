"""Whole models in memory: loading them, and running them fast, on one device or on a copy for each."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import auto_class, pad_relative_positions, skeleton
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.hardware import prefers_onednn
from tokengraft.pipeline.system.memory import drop, kept
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.system.runtime import Runtime

# Below these, converting to oneDNN's layout costs more than it saves.
_FEWEST_ROWS = 32
_FEWEST_WEIGHTS = 1 << 16

Item = TypeVar("Item")
Result = TypeVar("Result")
_spare_devices: WeakKeyDictionary[PreTrainedModel, list[torch.device]] = WeakKeyDictionary()
_replicas: WeakKeyDictionary[PreTrainedModel, list[PreTrainedModel]] = WeakKeyDictionary()
_ITEMS_PER_DEVICE = 2

# Above this share of one GPU's free memory, too little would be left for activations.
_SHARE_OF_ONE_GPU = 0.7


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's own. In fp32 on a CPU, it goes through the faster of the two libraries that torch has."""
    is_large = weight.numel() >= _FEWEST_WEIGHTS and states.shape[:-1].numel() >= _FEWEST_ROWS
    is_fp32 = states.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_large and states.device.type == "cpu" and is_fp32 and prefers_onednn():
        return nn.functional.linear(states.contiguous().to_mkldnn(), weight, bias).to_dense()
    return nn.functional.linear(states, weight, bias)


def use_fast_matmul(model: nn.Module) -> None:
    for layer in model.modules() if prefers_onednn() else ():
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu" and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, states: Tensor) -> Tensor:
    return linear(states, layer.weight, layer.bias)


def lend(model: PreTrainedModel, devices: list[torch.device]) -> None:
    """Copies go onto these once there is enough work for them, and last as long as the model."""
    _spare_devices[model] = devices


def map_over_devices(
    model: PreTrainedModel, work: Callable[[PreTrainedModel, Item], Result], items: Sequence[Item], activity: str
) -> Iterator[Result]:
    """`work(model, item)` for each, in order. The model's input rows may have changed since the last call."""
    spare = _spare_devices.get(model, [])
    if model not in _replicas and spare and len(items) >= _ITEMS_PER_DEVICE * (1 + len(spare)):
        _replicas[model] = [_copied(model, device) for device in spare]
    idle: SimpleQueue[PreTrainedModel] = SimpleQueue()
    idle.put(model)
    for replica in (replicas := _replicas.get(model, [])):
        table, original = replica.get_input_embeddings(), model.get_input_embeddings()
        table.weight = torch.nn.Parameter(original.weight.to(replica.device), False)
        table.padding_idx = original.padding_idx
        idle.put(replica)

    @torch.no_grad()  # which each thread must say for itself
    def run(item: Item) -> Result:
        own = idle.get()
        try:
            return work(own, item)
        finally:
            idle.put(own)

    if not replicas:
        yield from map(run, track(items, activity))
        return
    pool = ThreadPoolExecutor(1 + len(replicas))
    try:
        results = pool.map(run, items)
        yield from (next(results) for _ in track(items, activity))
    finally:
        pool.shutdown(cancel_futures=True)


def _copied(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Straight to the device, with no second copy beside the first."""
    moved: dict[int, Any] = {id(part): torch.nn.Parameter(part.to(device), False) for part in model.parameters()}
    return deepcopy(model, moved).to(device)


def load_model(folder: Path, runtime: Runtime, *, spread: bool = True) -> PreTrainedModel:
    """Frozen, in evaluation mode, on the runtime's device and in its dtype.

    On CUDA the weights go straight to the GPU, and over every GPU if one is too small. Training places a model
    itself, and passes `spread=False`.
    """
    drop("model")
    return _load(folder, runtime, device_map(folder, runtime) if spread else None)


def shared_model(folder: Path, runtime: Runtime) -> PreTrainedModel:
    """As `load_model`, but the steps of a run share it, so it must be left as it was found."""
    return kept("model", (folder, runtime), lambda: _load(folder, runtime, device_map(folder, runtime)))


def take_model(folder: Path, runtime: Runtime) -> PreTrainedModel:
    """The shared one, for the caller to change as it likes."""
    model = shared_model(folder, runtime)
    drop("model")
    return model


def _load(folder: Path, runtime: Runtime, placement: str | dict[str, torch.device] | None) -> PreTrainedModel:
    model, loading = auto_class(folder).from_pretrained(
        folder,
        dtype=runtime.dtype,
        device_map=placement,
        weights_only=True,
        trust_remote_code=False,
        # On a GPU it would fetch compiled code from the Hub, chosen for inference, and we train in evaluation mode.
        use_kernels=False,
        output_loading_info=True,
    )
    # transformers would fill them with noise. A bare encoder's pooler feeds nothing that is read.
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith("pooler.")):
        raise InputError(f"The weights in {folder} lack {missing[0]}; use a whole checkpoint that matches its config.")
    model = (model if placement else model.to(runtime.device)).eval().requires_grad_(False)
    use_fast_matmul(model)
    if isinstance(placement, dict) and runtime.device.index is None:
        lend(model, _roomy_gpus(model))
    return model


def device_map(folder: Path, runtime: Runtime) -> str | dict[str, torch.device] | None:
    if runtime.device.type != "cuda":
        return None
    if runtime.device.index is None and torch.cuda.device_count() > 1:
        weights = skeleton(folder).num_parameters() * runtime.dtype.itemsize
        torch.cuda.empty_cache()  # what an earlier step left in PyTorch's cache would count as taken
        if weights > _SHARE_OF_ONE_GPU * torch.cuda.mem_get_info()[0]:
            return "auto"
    return {"": runtime.device}


def _roomy_gpus(model: PreTrainedModel) -> list[torch.device]:
    others = [torch.device("cuda", i) for i in range(torch.cuda.device_count()) if i != model.device.index]
    weights = model.get_memory_footprint()
    return [device for device in others if weights < _SHARE_OF_ONE_GPU * torch.cuda.mem_get_info(device)[0]]


def context_limit(model: PreTrainedModel) -> int:
    """The most tokens that the model reads at once, special ones included."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not limit or limit < 0:
        return torch.iinfo(torch.int32).max
    positions = pad_relative_positions(model)
    return limit - model.get_submodule(positions).padding_idx - 1 if positions else limit


@contextmanager
def intercepted_head(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """The states that reach the head. It gets no positions, so it computes no logits."""
    captured: list[Tensor] = []

    def intercept(head: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        captured.append(inputs[0])
        return (inputs[0][..., :0, :].detach().to(next(head.parameters()).dtype),)

    with model.get_output_embeddings().register_forward_pre_hook(intercept):
        yield captured


def final_hidden(
    model: PreTrainedModel,
    *,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """The states that the output embedding multiplies, after whatever the architecture puts in front of it."""
    options = {"use_cache": False} if model.can_generate() else {}
    with intercepted_head(model) as captured:
        model(input_ids=input_ids, inputs_embeds=inputs_embeds, attention_mask=attention_mask, **options)
    return captured.pop()


@torch.no_grad()
def scale_of(embedding: torch.nn.Embedding) -> float:
    """What the module multiplies its rows by, as Gemma's does."""
    ids = torch.arange(min(256, len(embedding.weight)), device=embedding.weight.device)
    return float(embedding(ids).float().norm() / embedding.weight[ids].float().norm())
