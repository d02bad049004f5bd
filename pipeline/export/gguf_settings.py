"""A model's config, as the keys of a GGUF file."""

import logging
from typing import Any

from tokengraft.pipeline.export.gguf_architectures import (
    SLIDING_PERIODS,
    attention_period,
    expert_count,
    head_size,
    recurrent_layers,
    rope_of,
)
from tokengraft.pipeline.system.json_files import Json

log = logging.getLogger(__name__)


def gguf_settings(config: Any, architecture: str) -> Json:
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


def _common(config: Any, architecture: str) -> Json:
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


def _experts(config: Any) -> Json:
    shared = getattr(config, "shared_expert_intermediate_size", 0) or getattr(config, "shared_intermediate_size", 0)
    return {
        "expert_count": expert_count(config),
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", 0) or config.intermediate_size,
        "expert_shared_feed_forward_length": shared,
    }


def _gemma(config: Any) -> Json:
    settings = {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(rope_of(config, "sliding_attention")["rope_theta"]),
    }
    if config.model_type == "gemma2":  # llama.cpp always caps its logits, so no cap is one too high to matter
        caps = {key: getattr(config, key) or 1e6 for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    else:
        caps = {"final_logit_softcapping": config.final_logit_softcapping}
    return settings | {key: float(cap) for key, cap in caps.items() if cap}


def _granite(config: Any) -> Json:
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


def _mamba(config: Any) -> Json:
    return {
        # A layer with no key heads is a recurrent one.
        "attention.head_count_kv": [0 if flag else config.num_key_value_heads for flag in recurrent_layers(config)],
        "ssm.conv_kernel": config.mamba_d_conv,
        "ssm.state_size": config.mamba_d_state,
        "ssm.group_count": config.mamba_n_groups,
        "ssm.time_step_rank": config.mamba_n_heads,
        "ssm.inner_size": config.mamba_expand * config.hidden_size,
    }


def _delta_net(config: Any) -> Json:
    rope = rope_of(config)
    rotated = int(head_size(config) * rope.get("partial_rotary_factor", 1.0))
    return {
        "rope.dimension_count": rotated,
        # These share the frequencies out among an image's axes; in text every axis has the same position.
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
        "full_attention_interval": attention_period(config),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
