"""Marian's and M2M100's tokenizers, which have no tokenizer.json: SentencePiece cuts text, and vocab.json has the ids.

Marian has one SentencePiece model for its inputs and another for its outputs, over the same ids. A `Vocabulary` cuts
as one of them does, and `other_side` gives the other.
"""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokengraft.pipeline.hub.model_config import M2M100, MARIAN, SPM_FILES
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.vocab.editing import rearranged
from tokengraft.pipeline.vocab.spelling import components
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

CODES = {MARIAN: re.compile(r">>(.+)<<"), M2M100: re.compile(r"__(.+)__")}
_ROLES = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
_CARRIED = (
    *("source_lang", "target_lang", "src_lang", "tgt_lang", "language_codes", "num_madeup_words"),
    *("model_max_length", "clean_up_tokenization_spaces"),
)
# Scores of the tokens that only the other side has. A character is then the last resort, and a longer one never taken.
_FOREIGN_CHARACTER, _FOREIGN_PER_CHARACTER = -50.0, -100.0
_SCORE_STEPS = 1024
_Proto: Any = vars(sentencepiece_model_pb2)["ModelProto"]
_NORMAL, _UNKNOWN = _Proto.SentencePiece.NORMAL, _Proto.SentencePiece.UNKNOWN
_UNIGRAM, _BPE = 1, 2


def read_spm_files(folder: Path, kind: str, config: Json, added: Sequence[str]) -> Vocabulary:
    """On its input side. `config` is the tokenizer's, and `added` names the tokens that its files declare."""
    protos = [_read_proto(folder / name) for name in SPM_FILES[kind]]
    ids = read_json(folder / "vocab.json")
    if "<unk>" not in ids or sorted(map(str, ids.values())) != sorted(map(str, range(len(ids)))):
        raise InputError(f"{folder}/vocab.json does not number its tokens from 0, with <unk>; download it again.")
    if len({(proto.trainer_spec.model_type, proto.normalizer_spec.precompiled_charsmap) for proto in protos}) > 1:
        raise InputError(f"The two SentencePiece models in {folder} are of different kinds; choose another model.")
    if kind == MARIAN and protos[0].trainer_spec.model_type != _UNIGRAM:
        raise InputError(f"{folder}/source.spm is no Unigram model, as OPUS-MT's are; choose another model.")
    names = sorted(ids, key=ids.__getitem__)
    scores = [{one.piece: one.score for one in proto.pieces if one.type == _NORMAL} for proto in protos]
    tokenizer = _tokenizer(names, scores[0], protos[0])
    roles = _ROLES | ({"bos": "<s>", "sep": "</s>"} if kind == M2M100 else {})
    options = {key: config[key] for key in _CARRIED if config.get(key) is not None} | {"tokenizer_class": kind}
    codes = [*filter(CODES[kind].fullmatch, names), *_fixed_codes(options)]
    tokenizer.add_special_tokens(list(dict.fromkeys([*codes, *roles.values(), *added])))
    opening = [f"__{options.get('src_lang', 'en')}__"] if kind == M2M100 else []
    tokenizer.post_processor = processors.TemplateProcessing(
        [*opening, "$A", "</s>"],
        [*opening, "$A", "$B", "</s>"],
        [(name, tokenizer.token_to_id(name)) for name in (*opening, "</s>")],
    )
    return Vocabulary(tokenizer.to_str(), roles, options | ({"other_scores": scores[1]} if kind == MARIAN else {}))


def write_spm_files(vocabulary: Vocabulary, folder: Path) -> None:
    kind, inputs = str(vocabulary.translator_class), input_side(vocabulary)
    for name, side in zip(SPM_FILES[kind], (inputs, other_side(inputs)), strict=False):
        (folder / name).write_bytes(_proto(side).SerializeToString())
    fixed = _fixed_codes(vocabulary.options)
    count = vocabulary.tokenizer.token_to_id(fixed[0]) if fixed else len(vocabulary)
    write_json(folder / "vocab.json", {name: i for i, name in enumerate(vocabulary.names[:count])})
    # Marian's class finds a code by itself, and would cut the text after a declared one otherwise.
    declared = {i: one for i, one in vocabulary.added.items() if not CODES[MARIAN].fullmatch(one["content"])}
    config = {key: value for key, value in vocabulary.options.items() if key in (*_CARRIED, "tokenizer_class")}
    config |= {f"{role}_token": name for role, name in vocabulary.role_names.items()}
    config["added_tokens_decoder"] = {i: {k: v for k, v in one.items() if k != "id"} for i, one in declared.items()}
    if listed := [vocabulary.names[i] for i in declared if i not in vocabulary.roles.values()]:
        config["additional_special_tokens"] = listed
    write_json(folder / "tokenizer_config.json", config)


def other_side(vocabulary: Vocabulary) -> Vocabulary:
    """Any but Marian's is its own."""
    if (scores := vocabulary.options.get("other_scores")) is None:
        return vocabulary
    model = vocabulary.definition["model"] | {"vocab": _scored(vocabulary.names, scores)}
    options = {"other_scores": _own_scores(vocabulary), "is_output": not vocabulary.options.get("is_output")}
    definition = json.dumps(vocabulary.definition | {"model": model})
    return Vocabulary(definition, vocabulary.role_names, vocabulary.options | options)


def input_side(vocabulary: Vocabulary) -> Vocabulary:
    return other_side(vocabulary) if vocabulary.options.get("is_output") else vocabulary


def as_published(source: Vocabulary, extended: Vocabulary, texts: Sequence[str]) -> Vocabulary:
    """An extension as these classes can hold it. M2M100's numbers its codes after all other tokens, and converters of
    Marian take the last token for the padding, so those move to the end."""
    if source.translator_class not in SPM_FILES:
        return extended
    if extended.family == "Unigram":
        extended = _with_measured_scores(extended, len(source), texts)
    first = next(iter(_fixed_codes(source.options)), None)
    tail = source.names.index(first) if first else len(source) - (source.roles["pad"] == len(source) - 1)
    return rearranged(extended, [*range(tail), *range(len(source), len(extended)), *range(tail, len(source))])


def _with_measured_scores(vocabulary: Vocabulary, first_new: int, texts: Sequence[str]) -> Vocabulary:
    """SentencePiece sums in fp32, which loses the small bonus by which a merge beats its parts. So new tokens get their
    log-frequencies, in steps that it adds exactly."""
    counts = np.bincount(vocabulary.stream(texts), minlength=len(vocabulary)) + 0.5
    scores = np.round(np.log(counts / counts.sum()) * _SCORE_STEPS) / _SCORE_STEPS
    model = vocabulary.definition["model"]
    pieces = [*model["vocab"][:first_new], *zip(vocabulary.names[first_new:], scores[first_new:].tolist(), strict=True)]
    return vocabulary.redefined(vocabulary.definition | {"model": model | {"vocab": pieces}})


def _fixed_codes(options: Json) -> list[str]:
    """M2M100's are in its class's code."""
    if options["tokenizer_class"] != M2M100:
        return []
    from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

    return [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES[options.get("language_codes", "m2m100")]]


def _read_proto(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path.parent} lacks {path.name}; download or copy the tokenizer's files again.")
    try:
        proto = _Proto.FromString(path.read_bytes())
    except Exception:  # protobuf's error has moved between its versions
        proto = _Proto()
    if not proto.pieces:
        raise InputError(f"{path} is no SentencePiece model; download or copy it again.")
    trainer, spaces = proto.trainer_spec, proto.normalizer_spec
    is_usual = spaces.add_dummy_prefix and spaces.remove_extra_whitespaces and trainer.split_by_whitespace
    if not is_usual or trainer.byte_fallback or trainer.model_type not in (_UNIGRAM, _BPE):
        raise InputError(
            f"{path} has fallback bytes, or treats spaces or words otherwise than SentencePiece does by default, which "
            "is not carried over; choose another model."
        )
    return proto


def _tokenizer(names: list[str], scores: Mapping[str, float], proto: Any) -> Tokenizer:
    if proto.trainer_spec.model_type == _UNIGRAM:
        tokenizer = Tokenizer(models.Unigram(_scored(names, scores), names.index("<unk>")))
    else:  # SentencePiece joins any two neighbours that spell a piece, the best-scored first
        ids = {name: i for i, name in enumerate(names)}
        pieces = sorted(filter(scores.__contains__, names), key=lambda name: -scores[name])
        splits = ((piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece)))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True))
    table = [normalizers.Precompiled(one) for one in [proto.normalizer_spec.precompiled_charsmap] if one]
    tokenizer.normalizer = normalizers.Sequence([*table, normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def _scored(names: Sequence[str], scores: Mapping[str, float]) -> list[tuple[str, float]]:
    def foreign(name: str) -> float:
        return _FOREIGN_CHARACTER if len(name) == 1 else _FOREIGN_PER_CHARACTER * len(name)

    return [(name, scores[name] if name in scores else foreign(name)) for name in names]


def _own_scores(vocabulary: Vocabulary) -> dict[str, float]:
    """Of the pieces that this side can cut text into."""
    model, markers = vocabulary.definition["model"], {token["content"] for token in vocabulary.added.values()}
    if model["type"] == "Unigram":
        pieces = {name: score for name, score in model["vocab"] if score > _FOREIGN_PER_CHARACTER}
    else:
        merged = dict.fromkeys(map("".join, model["merges"]))
        characters = (name for name in vocabulary.names if len(name) == 1)
        pieces = {name: -rank for rank, name in enumerate([*merged, *characters])}
    return {name: score for name, score in pieces.items() if name not in markers}


def _proto(vocabulary: Vocabulary) -> Any:
    proto = _Proto()
    proto.pieces.add(piece="<unk>", type=_UNKNOWN)
    for name, score in _own_scores(vocabulary).items():
        proto.pieces.add(piece=name, score=score)
    trainer = proto.trainer_spec
    trainer.model_type = _UNIGRAM if vocabulary.family == "Unigram" else _BPE
    trainer.vocab_size, trainer.bos_id, trainer.eos_id = len(proto.pieces), -1, -1
    for part in components(vocabulary.definition["normalizer"]):
        if table := part.get("precompiled_charsmap"):
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(table)
    return proto
