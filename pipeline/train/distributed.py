"""Training in one process or many: who holds what, and how they agree."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.model.blocks import blocks_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.runtime import Runtime

# Ranks read a large model from a shared disk at very different speeds, and NCCL would give up after ten minutes.
_PATIENCE = timedelta(hours=2)


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def fast_matmul(runtime: Runtime) -> Iterator[None]:
    """TF32 for the LM head, which stays in fp32. Left on, it would change the results of later steps."""
    if runtime.device.type != "cuda" or runtime.dtype != torch.bfloat16:
        yield
        return
    earlier = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(earlier)


class Ranks:
    def __init__(self, settings: TrainSettings, runtime: Runtime, tracker_folder: str) -> None:
        if runtime.device.type == "cuda" and int(os.environ.get("LOCAL_RANK", "0")) >= torch.cuda.device_count():
            raise InputError(
                f"There are more processes than the {torch.cuda.device_count()} GPUs; lower train.processes."
            )
        AcceleratorState._reset_state(reset_partial_state=True)  # a singleton, which remembers the last device
        # Without cpu=True, CPU ranks would each train alone.
        self.accelerator = Accelerator(
            cpu=runtime.device.type == "cpu",
            mixed_precision="no",
            device_placement=False,
            kwargs_handlers=[InitProcessGroupKwargs(timeout=_PATIENCE)],
            log_with=settings.tracker,
            project_dir=tracker_folder if settings.tracker else None,
        )
        self.accelerator.wait_for_everyone()  # until rank 0 has left the other GPUs
        self.count, self.index = self.accelerator.num_processes, self.accelerator.process_index
        is_spread = self.count > 1 and runtime.device.type == "cuda"
        self.runtime = Runtime(self.accelerator.device, runtime.dtype) if is_spread else runtime
        self.shards = self.count > 1 and settings.strategy == "fsdp"

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def shard(self, model: PreTrainedModel, cast: Callable[[nn.Module], None]) -> None:
        """Each rank keeps a slice of every block, which it has `cast` first. Embeddings and norms stay whole.

        Not through accelerate, which would shard those too.
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.runtime.device.type, (self.count,))
        policy = MixedPrecisionPolicy(param_dtype=self.runtime.dtype, reduce_dtype=torch.float32)
        for block in blocks_of(model):
            cast(block)
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        cast(model)
        # With no root above them, each block would keep its whole gradient until the backward pass ends.
        fully_shard(model, mesh=mesh, ignored_params=set(model.parameters()) - set(blocks_of(model).parameters()))

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        """Once a step, where torch's DDP would at every pass and would fix what has gradients for all phases.

        FSDP averages those of the weights that it shards.
        """
        gradients = []
        for part in parameters:
            # A mixture of experts leaves some weights unused in a step, and other ones on each rank.
            part.grad = torch.zeros_like(part) if part.grad is None else part.grad
            gradients.append(part.grad)
        unsharded = [one for one in gradients if self.count > 1 and not isinstance(one, DTensor)]
        for reducing in [torch.distributed.all_reduce(one.div_(self.count), async_op=True) for one in unsharded]:
            reducing.wait()
        return gradients

    def least(self, value: float) -> float:
        return min(self.sum(*(value * (rank == self.index) for rank in range(self.count))))

    def sum(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        return self.accelerator.reduce(
            torch.tensor(values, dtype=torch.float64, device=self.runtime.device), "sum"
        ).tolist()
