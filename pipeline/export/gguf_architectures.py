"""Which of llama.cpp's architectures runs a model, and its config as the keys of a GGUF file."""

import logging
from collections.abc import Iterator

from transformers import PreTrainedConfig

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json

log = logging.getLogger(__name__)

_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoehybrid": "granitehybrid",
}
_ROPE_TYPES = {"llama": ("default", "linear", "llama3"), "qwen35": ("default",), "qwen35moe": ("default",)}
# Every so many layers, one attends beyond the sliding window.
SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6}
# llama.cpp knows the 27B models by their depth, and scales their queries by width over heads.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def architecture_of(config: PreTrainedConfig) -> str:
    """`config` is the text model's. Raises InputError unless llama.cpp computes what transformers does."""
    if config.model_type not in _ARCHITECTURES:
        raise InputError(
            f"GGUF export supports {', '.join(_ARCHITECTURES)} models, not {config.model_type}; export it as hf."
        )
    architecture = _ARCHITECTURES[config.model_type]
    if architecture == "granitehybrid" and not any(_recurrent_layers(config)):
        architecture = "granitemoe" if expert_count(config) else "granite"
    if (rope := rope_of(config)["rope_type"]) not in _ROPE_TYPES.get(architecture, ("default", "linear")):
        raise InputError(f"GGUF export does not support this model's {rope} rope scaling; export it as hf.")
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if (built_in := "gelu" if architecture.startswith("gemma") else "silu") != activation.removesuffix("_pytorch_tanh"):
        raise InputError(f"llama.cpp would run this model with {built_in}, not its {activation}; export it as hf.")
    for key, value, assumed in _assumptions(config, architecture):
        if value != assumed:
            raise InputError(
                f"llama.cpp would run this model as if its {key} were {assumed}, not {value}; export it as hf."
            )
    return architecture


def gguf_settings(config: PreTrainedConfig, architecture: str) -> Json:
    """Without the architecture's prefix. A value's Python type decides how it is stored."""
    settings = _common(config, architecture)
    if expert_count(config):
        settings |= _experts(config)
    if architecture in SLIDING_PERIODS:
        settings |= _gemma(config)
    if architecture.startswith("granite"):
        settings |= _granite(config)
    if architecture == "granitehybrid":
        settings |= _mamba(config)
    if architecture.startswith("qwen35"):
        settings |= _delta_net(config)
    return settings


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def expert_count(config: PreTrainedConfig) -> int:
    return getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0)


def rope_of(config: PreTrainedConfig, layer_type: str = "full_attention") -> Json:
    return config.rope_parameters.get(layer_type) or config.rope_parameters


def _recurrent_layers(config: PreTrainedConfig) -> list[bool]:
    return [kind in ("mamba", "linear_attention") for kind in getattr(config, "layer_types", None) or ()]


def _attention_period(config: PreTrainedConfig) -> int:
    """Of a hybrid whose layers repeat: so many recurrent ones, and then one with attention."""
    return [*_recurrent_layers(config), False].index(False) + 1


def _assumptions(config: PreTrainedConfig, architecture: str) -> Iterator[tuple[str, object, object]]:
    """Settings that a GGUF file cannot state: the model's value, and the one that llama.cpp has built in."""
    layers = config.num_hidden_layers

    def layer_types(usual: str, period: int) -> tuple[str, object, object]:
        assumed = [usual if (i + 1) % period else "full_attention" for i in range(layers)]
        return "layer_types", config.layer_types, assumed

    yield "use_bidirectional_attention", bool(getattr(config, "use_bidirectional_attention", False)), False
    if architecture in SLIDING_PERIODS:
        yield layer_types("sliding_attention", SLIDING_PERIODS[architecture])
        is_27b = layers == _LAYERS_OF_27B[architecture]
        scalar = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
        yield "query_pre_attn_scalar", config.query_pre_attn_scalar, scalar
    if architecture == "gemma3":
        yield "sliding layers' rope_type", rope_of(config, "sliding_attention")["rope_type"], "default"
    if architecture in ("qwen2moe", "qwen3moe"):
        yield "norm_topk_prob", config.norm_topk_prob, architecture == "qwen3moe"
        yield "mlp_only_layers", config.mlp_only_layers, []
        yield "decoder_sparse_step", config.decoder_sparse_step, 1
    if architecture.startswith("qwen35"):
        yield layer_types("linear_attention", _attention_period(config))
        yield "linear_value_head_dim", config.linear_value_head_dim, config.linear_key_head_dim
    if architecture == "granitehybrid":
        yield "mamba_expand", config.mamba_expand, 2
        yield "mamba_n_groups", config.mamba_n_groups, 1  # with more, it normalizes each group by itself
        yield "mamba_proj_bias", config.mamba_proj_bias, False


def _common(config: PreTrainedConfig, architecture: str) -> Json:
    context, window, rope = config.max_position_embeddings, getattr(config, "sliding_window", None), rope_of(config)
    # llama.cpp has no sliding window for these architectures; within one window that changes nothing.
    if window and window < context and architecture not in SLIDING_PERIODS:
        log.warning("The GGUF file declares a context of %d tokens, this model's sliding window.", window)
        context = window
    settings = {
        "context_length": context,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": getattr(config, "intermediate_size", 0),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size(config),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    return settings


def _experts(config: PreTrainedConfig) -> Json:
    shared = getattr(config, "shared_expert_intermediate_size", 0) or getattr(config, "shared_intermediate_size", 0)
    return {
        "expert_count": expert_count(config),
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", 0) or config.intermediate_size,
        "expert_shared_feed_forward_length": shared,
    }


def _gemma(config: PreTrainedConfig) -> Json:
    settings = {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(rope_of(config, "sliding_attention")["rope_theta"]),
    }
    if config.model_type == "gemma2":  # llama.cpp always caps its logits, so no cap is one too high to matter
        caps = {key: getattr(config, key) or 1e6 for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    else:
        caps = {"final_logit_softcapping": config.final_logit_softcapping}
    return settings | {key: float(cap) for key, cap in caps.items() if cap}


def _granite(config: PreTrainedConfig) -> Json:
    settings = {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
        # For Granite, llama.cpp reads this key as whether to rotate at all.
        "rope.scaling.finetuned": getattr(config, "position_embedding_type", "rope") == "rope",
    }
    if config.model_type == "granitemoehybrid" and not expert_count(config):
        settings["feed_forward_length"] = config.shared_intermediate_size
    return settings


def _mamba(config: PreTrainedConfig) -> Json:
    return {
        # A layer with no key heads is a recurrent one.
        "attention.head_count_kv": [0 if flag else config.num_key_value_heads for flag in _recurrent_layers(config)],
        "ssm.conv_kernel": config.mamba_d_conv,
        "ssm.state_size": config.mamba_d_state,
        "ssm.group_count": config.mamba_n_groups,
        "ssm.time_step_rank": config.mamba_n_heads,
        "ssm.inner_size": config.mamba_expand * config.hidden_size,
    }


def _delta_net(config: PreTrainedConfig) -> Json:
    rope = rope_of(config)
    rotated = int(head_size(config) * rope.get("partial_rotary_factor", 1.0))
    return {
        "rope.dimension_count": rotated,
        # These share the frequencies out among an image's axes; in text every axis has the same position.
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
        "full_attention_interval": _attention_period(config),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
