"""A model and its byte-level BPE tokenizer as an unquantized GGUF file, written one tensor at a time."""

import logging
from functools import partial
from typing import Any

import gguf
import torch
from gguf import TokenType
from torch import Tensor

from tokengraft.pipeline.checkpoint.layout import Layout
from tokengraft.pipeline.checkpoint.tensor_files import FLOATS, NewTensor, StoredTensor
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def write_gguf(writer: Any, layout: Layout, vocabulary: Vocabulary, pretokenizer: str, stops: list[int]) -> str:
    """Returns the dtype of the matrices."""
    tensors = _tensors(layout, writer.arch)
    dtype = tensors["token_embd.weight"].dtype
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
    _add_shape(writer, layout.model.config)
    _add_vocabulary(writer, vocabulary, pretokenizer, layout.model.config.vocab_size, stops)
    for name, part in tensors.items():
        writer.add_tensor_info(name, part.shape, None, part.nbytes, gguf.GGMLQuantizationType[part.dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for part in track(list(tensors.values()), "writing tensors"):
        writer.write_tensor_data(part.load().to(FLOATS[part.dtype]).contiguous().view(torch.uint8).numpy())
    return dtype


def _add_vocabulary(writer: Any, vocabulary: Vocabulary, pretokenizer: str, rows: int, stops: list[int]) -> None:
    """llama.cpp wants a token for every row, so padding rows get unused ones."""

    def kind(i: int) -> int:
        if i >= len(vocabulary) or not vocabulary.names[i]:
            return TokenType.UNUSED
        if vocabulary.special[i]:
            return TokenType.CONTROL
        return TokenType.USER_DEFINED if i in vocabulary.added else TokenType.NORMAL

    kinds = [kind(i) for i in range(rows)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pretokenizer)
    writer.add_token_list([f"[PAD{i}]" if kinds[i] == TokenType.UNUSED else vocabulary.names[i] for i in range(rows)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in vocabulary.definition["model"]["merges"]])

    framed = vocabulary.tokenizer.encode("a")
    opens, closes = bool(framed.special_tokens_mask[0]), bool(framed.special_tokens_mask[-1])
    # Always named: llama.cpp's own default for both is token 11.
    writer.add_bos_token_id(framed.ids[0] if opens else vocabulary.start)
    writer.add_eos_token_id(vocabulary.end)
    writer.add_add_bos_token(opens)
    writer.add_add_eos_token(closes)
    for role, add in (("unk", writer.add_unk_token_id), ("pad", writer.add_pad_token_id)):
        if role in vocabulary.roles:
            add(vocabulary.roles[role])
    # The format has room for two more tokens that end a generation.
    others = [i for i in stops if i != vocabulary.end]
    for i, add in zip(others, (writer.add_eot_token_id, writer.add_eom_token_id), strict=False):
        add(i)
    if template := vocabulary.options.get("chat_template"):
        writer.add_chat_template(template)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_shape(writer: Any, config: Any) -> None:
    context = config.max_position_embeddings
    # llama.cpp has no sliding window for these architectures; within one window that changes nothing.
    if (window := getattr(config, "sliding_window", None)) and window < context:
        log.warning("The GGUF file declares a context of %d tokens, this model's sliding window.", window)
        context = window
    writer.add_context_length(context)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])


def _tensors(layout: Layout, architecture: str) -> dict[str, NewTensor]:
    config = layout.model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    parameters = dict(layout.model.named_parameters())
    stored = {name: part for name, part in layout.body().items() if name in parameters}
    stored["model.embed_tokens.weight"] = layout.stored[layout.input]
    if not layout.tied:
        stored["lm_head.weight"] = layout.stored[layout.head]
    tensors = {}
    for name, part in stored.items():
        rotated = architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")
        make = partial(_interleaved, part, _head_size(config)) if rotated else part.load
        # llama.cpp adds and multiplies by vectors only in fp32.
        dtype = part.dtype if len(part.shape) > 1 and part.dtype in ("F16", "BF16") else "F32"
        tensors[str(names.get_name(name, try_suffixes=(".weight", ".bias")))] = NewTensor(dtype, part.shape, make)
    if config.rope_parameters["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = NewTensor.of(_frequency_divisors(layout), "F32")
    return tensors


def _interleaved(stored: StoredTensor, head_size: int) -> Tensor:
    """transformers rotates a head's dimension i with i + half; llama.cpp's Llama rotates neighbours."""
    values = stored.load()
    return values.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(values.shape)


def _frequency_divisors(layout: Layout) -> Tensor:
    """Llama 3's long-context scaling, as the ratio of the plain rotary frequencies to those that transformers uses."""
    config, size = layout.model.config, _head_size(layout.model.config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    return plain / type(layout.model.base_model.rotary_emb)(config).inv_freq
