"""A checkpoint's tensors, named and arranged as llama.cpp reads them. None is loaded before it is written."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tokengraft.pipeline.checkpoint.layout import Layout, LazyTensor, StoredTensor
from tokengraft.pipeline.export.gguf_architectures import SLIDING_PERIODS, expert_count, head_size, rope_of
from tokengraft.pipeline.system.errors import InputError

# Of the text model, inside a multimodal wrapper or not.
_STORED = re.compile(r"(?:model\.|language_model\.)*(?:layers\.(?P<layer>\d+)\.(?P<inner>.+)|norm\.weight)")
_ONE_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(\w+)\.weight")
# A module with two names holds the gate's rows and then the up projection's.
_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{
        f"mlp.{owner}{part}_proj": f"ffn_{part}{ending}"
        for owner, ending in (("", ""), ("experts.", "_exps"), ("shared_expert.", "_shexp"))
        for part in ("gate", "up", "down")
    },
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_exps ffn_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    "mamba.in_proj": "ssm_in",
    "mamba.D": "ssm_d",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    **{
        f"{owner}.{part}": f"ssm_{name}"
        for owner in ("mamba", "linear_attn")
        for part, name in {"conv1d": "conv1d", "dt": "dt", "A_log": "a", "norm": "norm", "out_proj": "out"}.items()
    },
}
# llama.cpp needs these in fp32, as it does vectors; rounding a router would also change which experts run.
_EXACT = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ssm_a", "ssm_d")


def gguf_tensors(layout: Layout, architecture: str) -> dict[str, LazyTensor]:
    config, tensors = layout.model.config.get_text_config(), {}
    for name, part in _named(layout, architecture):
        for change in _changes(_module(name), config, architecture):
            part = _changed(part, change)
        keeps_dtype = is_matrix(name, part) and part.dtype in ("F16", "BF16")
        tensors[name] = LazyTensor(part.dtype if keeps_dtype else "F32", part.shape, part.load)
    if rope_of(config)["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = LazyTensor.of(_frequency_divisors(layout), "F32")
    return tensors


def is_matrix(name: str, part: LazyTensor) -> bool:
    """Whether llama.cpp only multiplies by it or looks rows up in it, and so takes it in any type."""
    return len(part.shape) > 1 and _module(name) not in _EXACT


def _module(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]


def _named(layout: Layout, architecture: str) -> Iterator[tuple[str, LazyTensor]]:
    config, modules = layout.model.config.get_text_config(), dict(_MODULES)
    if architecture in SLIDING_PERIODS or architecture.startswith("qwen35"):
        modules["post_attention_layernorm"] = "post_attention_norm"
    if not expert_count(config):  # then the shared expert is the plain feed-forward network
        modules = {module: name.replace("_shexp", "") for module, name in modules.items()}
    for stored, part in _with_experts_stacked(layout.backbone()).items():
        if not (found := _STORED.fullmatch(stored)) or "rotary_emb" in stored or 0 in part.shape:
            continue
        if not found["layer"]:
            yield "output_norm.weight", part
            continue
        module = re.sub(r"\.weight$|[._]bias$", "", found["inner"])
        if module not in modules:
            raise InputError(f"llama.cpp has no place for this model's {stored}; export it as hf.")
        names = modules[module].split()
        ending = ".bias" if stored.endswith("bias") else "" if names[0] in ("ssm_a", "ssm_d") else ".weight"
        for i, name in enumerate(names):
            half = _changed(part, partial(_half, i)) if len(names) > 1 else part
            yield f"blk.{found['layer']}.{name}{ending}", half
    yield "token_embd.weight", layout.stored[layout.input]
    if layout.head and not layout.tied:
        yield "output.weight", layout.stored[layout.head]


def _changed(part: LazyTensor, change: Callable[[Tensor], Tensor]) -> LazyTensor:
    shape = change(torch.empty(part.shape, device="meta")).shape
    return LazyTensor(part.dtype, tuple(shape), lambda: change(part.load()))


def _with_experts_stacked(stored: dict[str, StoredTensor]) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    experts: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for name, part in stored.items():
        if found := _ONE_EXPERT.fullmatch(name):
            experts[found[1] + found[3]][int(found[2])] = part
        else:
            tensors[name] = part
    for name, parts in experts.items():
        tensors[name] = LazyTensor(parts[0].dtype, (len(parts), *parts[0].shape), partial(_stacked, parts))
    return tensors


def _stacked(parts: dict[int, StoredTensor]) -> Tensor:
    return torch.stack([parts[i].load() for i in range(len(parts))])


def _half(i: int, values: Tensor) -> Tensor:
    return values.chunk(2, -2)[i]


def _changes(module: str, config: PreTrainedConfig, architecture: str) -> Iterator[Callable[[Tensor], Tensor]]:
    if architecture.startswith(("llama", "granite")) and module in ("attn_q", "attn_k"):
        yield partial(_interleaved, head_size(config))
    if architecture.startswith(("gemma", "qwen35")) and module.endswith("_norm") and module != "ssm_norm":
        yield lambda values: values.float() + 1  # transformers stores a gain's distance from one
    if module == "ssm_a":
        yield lambda values: -values.float().exp()
    if module in ("ssm_conv1d", "ffn_gate_inp_shexp"):
        yield torch.squeeze
    if architecture == "granitehybrid" and module in ("ssm_a", "ssm_d"):
        yield lambda values: values[:, None]
    is_per_value_head = module.startswith("ssm_") or module in ("attn_qkv", "attn_gate")
    if architecture.startswith("qwen35") and is_per_value_head and module != "ssm_norm":
        size = 1 if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_value_head_dim
        yield partial(_value_heads_tiled, config, size, 1 if module == "ssm_out" else 0)


def _interleaved(size: int, values: Tensor) -> Tensor:
    """transformers rotates a head's dimension i with i + half; llama.cpp's Llama and Granite rotate neighbours."""
    return values.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).reshape(values.shape)


def _value_heads_tiled(config: PreTrainedConfig, size: int, axis: int, values: Tensor) -> Tensor:
    """In transformers, neighbouring value heads share a key head; llama.cpp cycles through the key heads.

    The value heads come last along `axis`, after the queries and keys if there are any.
    """
    order = torch.arange(values.shape[axis], device=values.device)
    last = order[-config.linear_num_value_heads * size :]
    tiled = last.view(config.linear_num_key_heads, -1, size).transpose(0, 1).flatten()
    return values.index_select(axis, torch.cat([order[: -len(last)], tiled]))


def _frequency_divisors(layout: Layout) -> Tensor:
    """Llama 3's long-context scaling, as the ratio of the plain rotary frequencies to those that transformers uses."""
    config = layout.model.config.get_text_config()
    size = head_size(config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    return plain / type(layout.model.get_decoder().rotary_emb)(config).inv_freq
