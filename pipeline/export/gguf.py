"""An unquantized GGUF file for llama.cpp, written one tensor at a time."""

import logging
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import Layout, read_layout
from tokengraft.pipeline.checkpoint.tensor_files import FLOATS, NewTensor, StoredTensor
from tokengraft.pipeline.checkpoint.token_ids import stop_ids
from tokengraft.pipeline.export.card import source_licence, source_name, write_card
from tokengraft.pipeline.export.gguf_vocabulary import add_vocabulary
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer

log = logging.getLogger(__name__)

FILE = "model.gguf"
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ROPE_TYPES = {"llama": ("default", "linear", "llama3")}
_USAGE = """```sh
llama-completion -m model.gguf -p "Your text"
llama-quantize model.gguf model-q8_0.gguf Q8_0
```

Needs a llama.cpp that has the pre-tokenizer `{pretokenizer}`."""


def check_gguf(folder: Path) -> None:
    if find_spec("gguf") is None:
        raise InputError("GGUF export needs the gguf package; install it with `pip install 'tokengraft[gguf]'`.")
    config = skeleton(folder).config
    if config.model_type not in _ARCHITECTURES:
        raise InputError(
            f"GGUF export supports {', '.join(_ARCHITECTURES)} models, not {config.model_type}; export it as hf."
        )
    rope = config.rope_parameters["rope_type"]
    if rope not in _ROPE_TYPES.get(_ARCHITECTURES[config.model_type], ("default", "linear")):
        raise InputError(f"GGUF export does not support this model's {rope} rope scaling; export it as hf.")
    if config.hidden_act != "silu":
        raise InputError(f"llama.cpp would run this model with silu, not its {config.hidden_act}; export it as hf.")


def export_gguf(model_folder: Path, out: Path, facts: Json) -> Json:
    check_gguf(model_folder)
    import gguf

    layout, vocabulary = read_layout(model_folder), load_vocabulary(model_folder)
    layout.check_whole()
    if (pretokenizer := llama_cpp_pretokenizer(vocabulary.definition)) is None:
        raise InputError(
            "llama.cpp has no pre-tokenizer that cuts text as this model's does; "
            "add `export: [gguf]` to the workflow and run it again."
        )
    config = layout.model.config
    architecture = _ARCHITECTURES[config.model_type]
    tensors = _tensors(layout, architecture)
    dtype = tensors["token_embd.weight"].dtype
    out.mkdir()
    writer = gguf.GGUFWriter(out / FILE, architecture)
    writer.add_name(source_name(facts).rpartition("/")[2])
    if isinstance(licence := source_licence(facts).get("license"), str):
        writer.add_license(licence)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
    _add_shape(writer, config)
    add_vocabulary(writer, vocabulary, pretokenizer, config.vocab_size, stop_ids(model_folder))
    _write(writer, tensors)
    write_card(model_folder, out, facts, "gguf", _USAGE.format(pretokenizer=pretokenizer))
    return {"format": "gguf", "architecture": architecture, "dtype": dtype, "llama_cpp_pretokenizer": pretokenizer}


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_shape(writer: Any, config: Any) -> None:
    import gguf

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
    import gguf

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


def _write(writer: Any, tensors: dict[str, NewTensor]) -> None:
    import gguf

    try:
        for name, part in tensors.items():
            writer.add_tensor_info(name, part.shape, None, part.nbytes, gguf.GGMLQuantizationType[part.dtype])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for part in track(list(tensors.values()), "writing tensors"):
            writer.write_tensor_data(part.load().to(FLOATS[part.dtype]).contiguous().view(torch.uint8).numpy())
    finally:
        writer.close()
