"""A model and its tokenizer as a GGUF file, written one tensor at a time."""

import math
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType

from tokengraft.pipeline.checkpoint.layout import Layout
from tokengraft.pipeline.checkpoint.tensor_files import FLOATS, NewTensor
from tokengraft.pipeline.export.gguf_settings import gguf_settings
from tokengraft.pipeline.export.gguf_tensors import gguf_tensors, is_matrix
from tokengraft.pipeline.export.gguf_vocabulary import add_vocabulary
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_VALUE_TYPES = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, bool: GGUFValueType.BOOL}
_ROWS_PER_BLOCK = 1024


def write_gguf(
    writer: Any, layout: Layout, vocabulary: Vocabulary, pretokenizer: str, stops: list[int], quantized: str | None
) -> str:
    """`quantized` is a type such as Q8_0. Returns the type of the matrices."""
    config, tensors = layout.model.config.get_text_config(), gguf_tensors(layout, writer.arch)
    dtype = quantized or tensors["token_embd.weight"].dtype
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
    if quantized:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in gguf_settings(config, writer.arch).items():
        kind = _VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, kind)
    add_vocabulary(writer, vocabulary, pretokenizer, config.vocab_size, stops)
    types = {name: _stored_type(name, part, quantized) for name, part in tensors.items()}
    for name, part in tensors.items():
        values, size = gguf.GGML_QUANT_SIZES[types[name]]
        writer.add_tensor_info(name, part.shape, None, math.prod(part.shape) // values * size, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in track(list(tensors), "writing tensors"):
        writer.write_tensor_data(_as_bytes(tensors[name], types[name]))
    return dtype


def _stored_type(name: str, part: NewTensor, quantized: str | None) -> GGMLQuantizationType:
    """A row that is no whole number of blocks cannot be quantized."""
    wanted = GGMLQuantizationType[quantized if quantized and is_matrix(name, part) else part.dtype]
    return GGMLQuantizationType[part.dtype] if part.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _as_bytes(part: NewTensor, kind: GGMLQuantizationType) -> np.ndarray:
    if kind.name in FLOATS:
        return part.load().to(FLOATS[kind.name]).contiguous().view(torch.uint8).numpy()
    blocks = part.load().flatten(0, -2).split(_ROWS_PER_BLOCK)
    return np.concatenate([gguf.quantize(block.float().numpy(), kind) for block in blocks])
