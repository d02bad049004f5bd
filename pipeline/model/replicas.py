"""Passes without gradients on every GPU at once, each with its own copy of the model."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.system.progress import track

Item = TypeVar("Item")
Result = TypeVar("Result")
_spare_devices: WeakKeyDictionary[PreTrainedModel, list[torch.device]] = WeakKeyDictionary()
_replicas: WeakKeyDictionary[PreTrainedModel, list[PreTrainedModel]] = WeakKeyDictionary()
_ITEMS_PER_DEVICE = 2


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
