"""The GGUF export, for llama.cpp: a model and its tokenizer in one file, written one tensor at a time."""

import logging
import math
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, TokenType

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import FLOATS, LazyTensor, read_layout
from tokengraft.pipeline.checkpoint.token_ids import stop_ids
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.export.card import CardFacts, write_card
from tokengraft.pipeline.export.gguf_architectures import architecture_of, gguf_settings
from tokengraft.pipeline.export.gguf_tensors import gguf_tensors, is_matrix
from tokengraft.pipeline.export.hf import ignored_head
from tokengraft.pipeline.export.ollama import write_modelfile
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer, puts_space_first
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_FILE = "model.gguf"
_USAGE = """```sh
llama-completion -m model.gguf -p "Your text"
{quantize}```

Needs a llama.cpp that has the pre-tokenizer `{pretokenizer}`."""
_QUANTIZE = "llama-quantize model.gguf model-q8_0.gguf Q8_0\n"
_VALUE_TYPES = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, bool: GGUFValueType.BOOL}
_ROWS_PER_BLOCK = 1024


def check_gguf(folder: Path, workflow: Workflow) -> None:
    architecture = architecture_of(skeleton(folder).config.get_text_config())
    if folder_kind(folder) != "causal":
        raise InputError("GGUF export supports only causal language models; export this one as hf.")
    if ignored_head(folder):
        raise InputError(
            f"llama.cpp has no place for a {architecture} model's untied LM head; run again from a tied source, "
            "which stays tied, or export it as hf."
        )


def export_gguf(model: Path, out: Path, facts: CardFacts, quantize: str | None = None) -> Json:
    layout, vocabulary, stops = read_layout(model), load_vocabulary(model), stop_ids(model)
    layout.check_whole()
    if (pretokenizer := llama_cpp_pretokenizer(vocabulary.definition)) is None:
        raise InputError(
            "llama.cpp has no pre-tokenizer that cuts text as this model's does; "
            "add `export: [gguf]` to the workflow and run it again."
        )
    if (config := layout.model.config.get_text_config()) is not layout.model.config:
        log.warning("The GGUF file holds only this model's text part.")
    architecture, quantized = architecture_of(config), quantize and quantize.upper()
    tensors = gguf_tensors(layout, architecture)
    dtype = quantized or tensors["token_embd.weight"].dtype
    out.mkdir()
    with closing(GGUFWriter(out / _FILE, architecture)) as writer:
        writer.add_name(facts.short_name)
        if isinstance(licence := facts.licence.get("license"), str):
            writer.add_license(licence)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
        if quantized:
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in gguf_settings(config, architecture).items():
            kind = _VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
        _add_vocabulary(writer, vocabulary, pretokenizer, config.vocab_size, stops)
        _write_tensors(writer, tensors, quantized)
    needs = write_modelfile(vocabulary, stops, out / _FILE, architecture, pretokenizer)
    usage = _USAGE.format(pretokenizer=pretokenizer, quantize="" if quantize else _QUANTIZE)
    write_card(model, out, facts, "gguf", f"{usage} {needs}".strip())
    return {"architecture": architecture, "dtype": dtype, "llama_cpp_pretokenizer": pretokenizer}


def _add_vocabulary(writer: GGUFWriter, vocabulary: Vocabulary, pretokenizer: str, size: int, stops: list[int]) -> None:
    """llama.cpp wants a token for each of the `size` embeddings, so padding gets unused ones."""
    kinds = [_kind(vocabulary, i) for i in range(size)]
    names = [f"[PAD{i}]" if kind == TokenType.UNUSED else vocabulary.names[i] for i, kind in enumerate(kinds)]
    writer.add_tokenizer_model("gpt2" if vocabulary.spelling.byte_level else "llama")
    writer.add_tokenizer_pre(pretokenizer)
    writer.add_token_list(names)
    writer.add_token_types(kinds)
    if vocabulary.spelling.byte_level:
        writer.add_token_merges([" ".join(pair) for pair in vocabulary.definition["model"]["merges"]])
    else:
        writer.add_token_scores(_scores(names, kinds, vocabulary.definition["model"]["merges"]))
        writer.add_add_space_prefix(puts_space_first(vocabulary.definition))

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


def _kind(vocabulary: Vocabulary, i: int) -> int:
    if i >= len(vocabulary) or not (name := vocabulary.names[i]):
        return TokenType.UNUSED
    if vocabulary.special[i]:
        return TokenType.CONTROL
    if vocabulary.spelling.is_fallback(name):
        return TokenType.BYTE
    # Gemma lists its runs of spaces as added tokens, but llama.cpp would print those with their marks.
    is_literal = vocabulary.spelling.byte_level or vocabulary.tokens[i] == name.encode()
    return TokenType.USER_DEFINED if i in vocabulary.added and is_literal else TokenType.NORMAL


def _scores(names: list[str], kinds: list[int], merges: list[list[str]]) -> list[float]:
    """llama.cpp reads no merges for this family: it joins whichever neighbours make the token of the highest score.

    BPE cuts a stretch of text as it would cut that stretch alone, so only one pair can ever meet to make a given token.
    With that pair's rank for a score, both take the same steps.
    """
    ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}
    pairs = [
        _last_pair(name, ranks) if kind == TokenType.NORMAL else None for name, kind in zip(names, kinds, strict=True)
    ]
    if unmerged := ["".join(pair) for pair in pairs if pair and pair not in ranks]:
        log.warning(
            "No merge makes %d of the tokens, such as %r, but llama.cpp will use them; "
            "its ids differ from the tokenizer's on text that holds them.",
            len(unmerged),
            unmerged[0],
        )
    return [-float(ranks.get(pair, len(ranks)) if pair else len(ranks)) for pair in pairs]


def _last_pair(name: str, ranks: dict[tuple[str, str], int]) -> tuple[str, str] | None:
    """The two pieces that merging leaves of a token's characters, if it gets so far."""
    pieces = list(name)
    while len(pieces) > 2:
        rank, at = min((ranks.get(pair, len(ranks)), at) for at, pair in enumerate(pairwise(pieces)))
        if rank == len(ranks):
            return None
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return (pieces[0], pieces[1]) if len(pieces) == 2 else None


def _write_tensors(writer: GGUFWriter, tensors: dict[str, LazyTensor], quantized: str | None) -> None:
    """After the header, which must list them first. `quantized` is a type such as Q8_0."""
    types = {name: _stored_type(name, part, quantized) for name, part in tensors.items()}
    for name, part in tensors.items():
        values, size = gguf.GGML_QUANT_SIZES[types[name]]
        writer.add_tensor_info(name, part.shape, np.dtype("f4"), math.prod(part.shape) // values * size, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in track(list(tensors), "writing tensors"):
        writer.write_tensor_data(_as_bytes(tensors[name], types[name]))


def _stored_type(name: str, part: LazyTensor, quantized: str | None) -> GGMLQuantizationType:
    """A row that is no whole number of blocks cannot be quantized."""
    wanted = GGMLQuantizationType[quantized if quantized and is_matrix(name, part) else part.dtype]
    return GGMLQuantizationType[part.dtype] if part.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _as_bytes(part: LazyTensor, kind: GGMLQuantizationType) -> np.ndarray:
    if kind.name in FLOATS:
        return part.load().to(FLOATS[kind.name]).contiguous().view(torch.uint8).numpy()
    blocks = part.load().flatten(0, -2).split(_ROWS_PER_BLOCK)
    return np.concatenate([gguf.quantize(block.float().numpy(), kind) for block in blocks])
