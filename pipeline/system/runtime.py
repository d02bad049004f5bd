"""Where tensors live and at what precision."""

from dataclasses import dataclass

import torch

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.hardware import choose_precision
from tokengraft.pipeline.system.memory import free_host_memory


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    """For the backbone and large matmuls. Trainable weights stay in fp32."""

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto", stored_in_bf16: bool = False) -> "Runtime":
        present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        if device == "auto":
            device = next(kind for kind, found in present.items() if found)
        elif not present[torch.device(device).type]:
            raise InputError(f"PyTorch sees no {device} device on this machine; set device to auto.")
        elif device.startswith("cuda:") and int(device.removeprefix("cuda:")) >= torch.cuda.device_count():
            raise InputError(f"There is no {device} among the {torch.cuda.device_count()} GPUs; set device to auto.")
        if device.startswith("cuda"):
            # cuDNN's attention compiles a plan for each new shape, and every generated token is one.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if precision == "auto":
            precision = choose_precision(device, stored_in_bf16)
        return cls(torch.device(device), torch.bfloat16 if precision == "bf16" else torch.float32)

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return free_host_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def autocast(self) -> torch.autocast:
        """For a backbone that may hold trainable weights in fp32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
