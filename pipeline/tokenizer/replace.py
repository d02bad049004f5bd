"""`replace`: a new tokenizer, trained on the corpus from the source's markers and an alphabet."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from tokenizers import Tokenizer

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.adopt import drops_space_before
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE, with_characters
from tokengraft.pipeline.tokenizer.grow import Grower, grow_as_requested
from tokengraft.pipeline.tokenizer.merges import count_letters, count_words, spell
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer, digit_groups, is_mark_heavy
from tokengraft.pipeline.tokenizer.prune import essential, pruning_base, pruning_order, removal_order
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token
from tokengraft.pipeline.vocab.chat import EMPTY_TURNS, ChatEncoder
from tokengraft.pipeline.vocab.editing import renumbered, with_tokens, without_tokens
from tokengraft.pipeline.vocab.files import overrides_pretokenizer
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.spelling import BYTE_LEVEL, Spelling
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_SPECIAL: Json = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_ALPHABET = sorted(map(BYTE_LEVEL.byte_name, range(256)))
_PRINTABLE_ASCII = [chr(code) for code in range(0x21, 0x7F)]
# For an encoder: how often the corpus must use a source token for it to stay, and the most that such tokens may take.
_FEWEST_USES, _KEPT_SHARE = 4, 0.875
_CHAT_CORE_SHARE, _LIKELY_SIZE = 0.25, 8192
_UNIGRAM_SEED_FACTOR, _UNIGRAM_ROUNDS, _UNIGRAM_SMOOTHING = 2, 5, 0.1
_NEVER = -1e4
"""A marker's Unigram score: text that happens to spell one is still text."""


def replace_tokenizer(request: Request) -> Built:
    source, settings = request.source, request.settings
    if settings.algorithm == "wordpiece":
        return _wordpiece(request)
    is_plain = (settings.algorithm, settings.pretokenizer, settings.supertokens) == ("bpe", "auto", False)
    if request.kind != "causal" and is_plain and not source.spelling.byte_level and source.family in EXTENDABLE:
        return _in_own_family(request)
    model_type = request.model_config.get("model_type")
    forced = source.spelling.byte_level and overrides_pretokenizer(model_type)

    def initial(preset: str) -> Vocabulary:
        normalizer = source.definition["normalizer"] if forced and preset == "source" else None
        start = initial_bpe(source, choose_pretokenizer(source, preset), normalizer)
        return _with_chat_core(start, request) if settings.algorithm == "bpe" else start

    if settings.algorithm == "unigram":
        return _unigram(initial(settings.pretokenizer), request)
    if settings.pretokenizer != "auto" or settings.supertokens:
        return grow_as_requested(initial(settings.pretokenizer), request)
    if not forced:
        preset = _llama_cpp_preset(source, request.texts.train) if request.for_gguf else "auto"
        return grow_as_requested(initial(preset), request)
    built = grow_as_requested(initial("source"), request)
    log.warning(
        "AutoTokenizer forces its own pre-tokenizer on %s models, so the source's is kept: "
        "%.2f bytes per token, where tokenizer.pretokenizer: marks would give %.2f.",
        model_type,
        bytes_per_token(built.target, request.texts.validation),
        bytes_per_token(Grower(initial("auto"), request.mixture).grow(len(built.target)), request.texts.validation),
    )
    return built


def carried_markers(source: Vocabulary) -> list[Json]:
    """Special and added tokens, but for whitespace and accented words, which are learned again if they matter,
    and Gemma's unused thousands."""
    known = {i: _SPECIAL | {"content": source.names[i]} for i in source.roles.values()} | source.added

    def is_marker(name: str) -> bool:
        survives_decoding = BYTE_LEVEL.to_bytes(name) == name.encode()
        return survives_decoding and len(name.strip("▁ \t\r\n")) > 1 and not re.fullmatch(r"<unused\d+>", name)

    declared = {*source.listed_tokens, *source.named_tokens.values()}
    return [
        token
        for i, token in sorted(known.items())
        if source.special[i] or token["content"] in declared or is_marker(token["content"])
    ]


def initial_bpe(source: Vocabulary, pretokenizer: Json, normalizer: Json | None = None) -> Vocabulary:
    parts = {
        "normalizer": normalizer,
        "pre_tokenizer": pretokenizer,
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        "model": {"type": "BPE", "merges": []},
    }
    return _assemble(source, parts, _ALPHABET, {})


def _assemble(source: Vocabulary, parts: Json, alphabet: list[str], new_roles: dict[str, str]) -> Vocabulary:
    markers = {name: _SPECIAL | {"content": name} for name in new_roles.values() if "unk" not in source.roles}
    carried = carried_markers(source)
    # New tokens begin with their space, so one that the source drops before a marker would be a token by itself.
    spaceless = drops_space_before(source, [token["content"] for token in carried if token["special"]])
    carried = [token | {"lstrip": True} if token["content"] in spaceless else token for token in carried]
    markers = {token["content"]: token for token in carried} | markers
    ids = {name: i for i, name in enumerate(dict.fromkeys([*markers, *alphabet]))}
    definition = parts | {
        "model": parts["model"] | {"vocab": ids},
        "added_tokens": [token | {"id": ids[name]} for name, token in markers.items()],
        "post_processor": renumbered(source.definition["post_processor"], ids),
    }
    roles = source.role_names | new_roles
    # A clean-up would take from decoded text the spaces that the new tokens hold.
    options = {key: value for key, value in source.options.items() if key != "clean_up_tokenization_spaces"}
    return Vocabulary(json.dumps(definition), roles, options)


def _llama_cpp_preset(source: Vocabulary, texts: Sequence[str]) -> str:
    """The source's own if llama.cpp has it and it suits the text: it keeps digits and the most tokens shared.

    `qwen2` differs from `qwen35` only at combining marks, and every Ollama has it.
    """
    if is_mark_heavy(texts):
        return "qwen35"
    own = source.spelling.byte_level and initial_bpe(source, choose_pretokenizer(source, "source"))
    return "source" if own and llama_cpp_pretokenizer(own.definition) else "qwen2"


def _with_chat_core(start: Vocabulary, request: Request) -> Vocabulary:
    """A chat model keeps the words of its template, and the commonest of its replies. Spelled anew, these are text that
    it was never tuned on, and it loses track of whose turn it is and when to stop.

    `start` is a byte-level alphabet. It gains a quarter of its room from the source, with the source's merges.
    """
    is_chat = request.kind == "causal" and request.source.is_chat
    if not (is_chat and request.retain_share and request.source.family == "byte-level BPE"):
        return start
    source = pruning_base(request.source)
    # The sample is small, so Zipf's law over the order of merges speaks for it as much again.
    counts = np.bincount(source.stream(request.texts.retain), minlength=len(source)).astype(float)
    zipf = 1 / np.arange(256, 256 + len(source))
    counts += zipf * max(1, counts.sum()) / zipf.sum()
    with suppress(InputError):
        counts[ChatEncoder(source).encode(EMPTY_TURNS)] += counts.sum()
    removals, _ = removal_order(source, counts, essential(source, keep_characters=False))
    room = int(_CHAT_CORE_SHARE * ((request.settings.size or _LIKELY_SIZE) - len(start)))
    merges = without_tokens(source, removals[: max(0, len(removals) - room)]).definition["model"]["merges"]
    names = dict.fromkeys(left + right for left, right in merges)
    grown = with_tokens(start, [name for name in names if start.tokenizer.token_to_id(name) is None]).definition
    return start.redefined(grown | {"model": grown["model"] | {"merges": merges}})


def _in_own_family(request: Request) -> Built:
    """An encoder must read words as it was trained to: normalized, and with a mark before the first. So its pipeline
    stays, and new tokens are merges of those of its own that the corpus uses."""
    base, size = pruning_base(request.source), request.settings.size
    removals, uses = pruning_order(base, request)
    rare = int(np.searchsorted(np.maximum.accumulate([0, *uses]), _FEWEST_USES)) - 1
    surplus = 0 if size is None else len(base) - int(_KEPT_SHARE * size)
    base = without_tokens(base, removals[: max(rare, surplus)])
    if size is not None and len(base) > size:
        raise InputError(f"tokenizer.vocab_size is {size}, but {len(base)} markers and characters must fit; raise it.")
    room = None if size is None else (size - len(base) + 1) // 2
    return grow_as_requested(with_characters(base, request.texts.train, 2, room), request)


def _wordpiece(request: Request) -> Built:
    """Its alphabet is ASCII and the text's commonest characters, in at most half of the room that is left."""
    source, size = request.source, request.settings.size
    unknown = source.role_names.get("unk", "[UNK]")
    parts = {
        "normalizer": None,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 200,
        },
    }
    texts, spelling = [*request.texts.train, *request.mixture.retain], Spelling.of(parts)
    characters = count_letters(parts | {"added_tokens": []}, texts, spelling.letters)
    alphabet = [*_PRINTABLE_ASCII, *("##" + character for character in _PRINTABLE_ASCII if character.isalnum())]
    room = None if size is None else (size - len(alphabet) - len(carried_markers(source))) // 2
    for name in alphabet:
        del characters[name]
    alphabet += sorted(name for name, _ in characters.most_common(room))
    # Cutting digits apart would make WordPiece decode them with spaces between, so their merges are limited instead.
    longest_number = max(digit_groups(source) or [0]) or None
    return grow_as_requested(_assemble(source, parts, alphabet, {"unk": unknown}), request, longest_number)


def _unigram(initial: Vocabulary, request: Request) -> Built:
    """Starts from a BPE vocabulary of twice the size, then alternates Viterbi counts with dropping the least useful.

    The `tokenizers` trainer sums in hash order, so no two of its results would be the same.
    """
    mixture, size, curve = request.mixture, request.settings.size, None
    grower = Grower(initial, mixture)
    if size is None:
        _, curve = grower.measure_sizes(request)
        size = curve["chosen"]
    seed = grower.grow(_UNIGRAM_SEED_FACTOR * size)
    words = [count_words(initial.definition, texts) for texts in (mixture.voters[0], mixture.retain)]
    retain_weight = mixture.retain_weights()[0]
    tokens = dict(zip(seed.names, seed.tokens, strict=True))

    def count(definition: Json, names: list[str]) -> np.ndarray:
        model = Tokenizer.from_str(json.dumps({"model": definition})).model
        own, retained = (
            np.bincount(spelled.ids, np.repeat(spelled.counts, spelled.lengths), len(names))
            for spelled in (spell(model, group) for group in words)
        )
        votes = zip(names, retained.tolist(), strict=True)
        return own + [mixture.retained_vote(tokens[name], times, retain_weight) for name, times in votes]

    names, markers = seed.names, len(initial.added)
    counts = count(seed.definition["model"], names)
    sizes = np.geomspace(len(names), min(size, len(names)), _UNIGRAM_ROUNDS).round().tolist()
    for wanted in track(sizes, "fitting Unigram"):
        loss = _loss_if_dropped(names, counts)
        loss[: len(initial)] = np.inf
        kept = np.sort(np.argsort(-loss, kind="stable")[: int(wanted)])
        names = [names[i] for i in kept]
        counts = count(_model(names, counts[kept], markers), names)
    return Built(initial.redefined(initial.definition | {"model": _model(names, counts, markers)}), curve)


def _scores(counts: np.ndarray) -> np.ndarray:
    # Rounded, so that the last bits of a platform's logarithm do not reach the file.
    return np.log((counts + _UNIGRAM_SMOOTHING) / (counts + _UNIGRAM_SMOOTHING).sum()).round(4)


def _model(names: list[str], counts: np.ndarray, markers: int) -> Json:
    scores = _scores(counts)
    scores[:markers] = _NEVER
    return {"type": "Unigram", "unk_id": None, "vocab": list(zip(names, scores.tolist(), strict=True))}


def _loss_if_dropped(names: list[str], counts: np.ndarray) -> np.ndarray:
    """The log-likelihood lost if each piece's uses fell to its best split into other pieces."""
    scores = _scores(counts)
    score = dict(zip(names, scores.tolist(), strict=True))

    def best_split(name: str) -> float:
        best = [0.0]
        for end in range(1, len(name) + 1):
            starts = range(end == len(name), end)
            best.append(max((best[i] + score[name[i:end]] for i in starts if name[i:end] in score), default=_NEVER))
        return best[-1]

    return counts * (scores - [best_split(name) for name in names])
