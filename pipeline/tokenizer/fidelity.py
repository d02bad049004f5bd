"""The tokenizer stage's check of its own result against what AutoTokenizer gives for the source."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tokengraft.pipeline.checkpoint.auto_tokenizer import PROBES
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.tokenizer.adopt import MODEL_OPTIONS
from tokengraft.pipeline.tokenizer.comparison import Loaded
from tokengraft.pipeline.tokenizer.framing import frames, translated_frames
from tokengraft.pipeline.tokenizer.initial import carried_markers
from tokengraft.pipeline.vocab.chat import template_markers
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer

Finding = tuple[str, Any, Any]
"""What was compared, what it should be, and what the result gives."""
_UNFRAMED = {"add_special_tokens": False, "return_token_type_ids": False, "return_attention_mask": True}
_MOST_MARKERS = 64
_SHOWN_CHARACTERS = 60


class Unfaithful(RuntimeError):
    """The new tokenizer differs from the source's in a way that its mode does not explain."""


def check_fidelity(source_folder: Path, adopted_folder: Path | None, out: Path, settings: TokenizerSettings) -> None:
    """Loads all sides as a user would, and raises at the first difference."""
    source, result = Loaded(source_folder), Loaded(out)
    if adopted_folder:
        findings = _adopted(source, Loaded(adopted_folder), result)
    else:
        findings = _derived(source, result, settings)
    for subject, expected, found in findings:
        if expected != found:
            raise Unfaithful(
                f"The new tokenizer differs in {subject}: {_short(found)} where {_short(expected)} is expected; "
                "report this bug in tokengraft"
            )


def _derived(source: Loaded, result: Loaded, settings: TokenizerSettings) -> Iterator[Finding]:
    replaced = settings.mode == "replace"
    markers = source.markers
    if replaced:  # whitespace and accented words are learned again
        carried = {token["content"] for token in carried_markers(source.vocabulary)}
        markers = [name for name in markers if name in carried or name in source.special]
    yield from _settings(source, result, (*MODEL_OPTIONS, "model_max_length", "split_special_tokens"))
    yield from _tokens(source, result, markers)
    for key, name in source.tokenizer.special_tokens_map.items():
        if name:
            yield key, name, result.tokenizer.special_tokens_map.get(key)
    if settings.mode == "extend":
        yield from _ids(source, result, every=not settings.keep_size)
    if all(side.vocabulary.spelling.byte_level for side in (source, result)):
        is_preset = llama_cpp_pretokenizer(result.vocabulary.definition) in ("qwen2", "qwen35")  # which add no space
        yield "adding a space before a text", source.opens_with_space() and not is_preset, result.opens_with_space()
    # Another pre-tokenizer may read spaces otherwise, and another vocabulary has no normalizer.
    exact = not replaced and not settings.supertokens and settings.pretokenizer in ("auto", "source")
    exact = exact and not ((settings.words or settings.words_file) and len(result.markers) > len(source.markers))
    yield from _encodings(source, result, markers, exact, framed=True)
    yield from _chats(source, result, markers, exact)
    if not replaced:
        yield from _decodings(source, result)
    elif result.vocabulary.spelling.byte_level:
        normalizer = result.vocabulary.tokenizer.normalizer  # qwen2's stays
        for text in map(normalizer.normalize_str, PROBES) if normalizer else PROBES:
            back = result.tokenizer.decode(result.tokenizer(text).input_ids, skip_special_tokens=True)
            if source.is_plain(text):
                yield "decoding", text.lstrip(" "), back.lstrip(" ")


def _adopted(source: Loaded, adopted: Loaded, result: Loaded) -> Iterator[Finding]:
    """The tokens are the adopted tokenizer's, and what surrounds them is the source's."""
    yield from _settings(source, result, MODEL_OPTIONS)
    yield from _settings(adopted, result, ("split_special_tokens",))
    yield from _tokens(adopted, result, adopted.markers)
    yield from _ids(adopted, result, every=True)
    yield "the tokens around a text", translated_frames(source.vocabulary, result.vocabulary), frames(result.vocabulary)
    mask = result.tokenizer.mask_token
    yield from _encodings(adopted, result, [name for name in adopted.markers if name != mask], True, framed=False)
    if mask and (own := source.tokenizer.mask_token) and not source.reads_space_before(own):
        yield f"reading a space before {mask}", False, result.reads_space_before(mask)
    if all(name in result.ids for name in template_markers(source.vocabulary)):
        template = source.tokenizer.chat_template or adopted.tokenizer.chat_template
        yield "the chat template", template, result.tokenizer.chat_template
    yield from _decodings(adopted, result)


def _settings(source: Loaded, result: Loaded, keys: Sequence[str]) -> Iterator[Finding]:
    for key in keys:
        yield key, getattr(source.tokenizer, key), getattr(result.tokenizer, key)


def _tokens(source: Loaded, result: Loaded, markers: Sequence[str]) -> Iterator[Finding]:
    yield "the added tokens that it lacks", [], sorted(set(markers) - set(result.markers))
    yield "the special tokens that it lacks", [], sorted(source.special - result.special)
    unlisted = set(source.tokenizer.all_special_tokens) - {"", *result.tokenizer.all_special_tokens}
    yield "the listed special tokens that it lacks", [], sorted(unlisted)


def _ids(source: Loaded, result: Loaded, every: bool) -> Iterator[Finding]:
    for name in {name for name, _ in source.ids.items() - result.ids.items()}:
        if every or name in result.ids:
            yield f"the id of {name!r}", source.ids[name], result.ids.get(name)


def _encodings(source: Loaded, result: Loaded, markers: Sequence[str], exact: bool, framed: bool) -> Iterator[Finding]:
    a, b = source.words
    texts = [a, f"{a} {b}", f" {a}", f"{a} {b} {a} {b}.", *(PROBES if exact else ())]
    marked = [
        form.format(a=a, b=b, marker=name)
        for name in source.sample(markers, _MOST_MARKERS)
        for form in ("{marker}", "{a}{marker}{b}", "{a} {marker} {b}", "{marker}{a} {marker}")
    ]
    if not exact:  # a marker that only a normalizer hid from the source is found now
        marked = [text for text in marked if source.finds_markers(text, markers)]
    calls: list[tuple[str, tuple[Any, ...]]] = [(f"encoding {text!r}", ([text],)) for text in (*texts, *marked)]
    if framed:
        calls.append((f"encoding the pair {a!r}, {b!r}", ([a], [b])))
    bare = {} if framed else _UNFRAMED
    for subject, arguments in calls:
        yield subject, *source.compare(result, markers, exact, *arguments, **bare)
    if framed and source.tokenizer.pad_token:
        batch = [a, " ".join([a, b] * 8)]
        yield "padding a batch", *source.compare(result, markers, exact, batch, padding=True)
        yield "padding a batch of pairs", *source.compare(result, markers, exact, batch, batch, padding=True)
    if not exact:
        for name in source.sample([name for name in markers if name in source.special], _MOST_MARKERS):
            if not source.reads_space_before(name):
                yield f"reading a space before {name}", False, result.reads_space_before(name)


def _chats(source: Loaded, result: Loaded, markers: Sequence[str], exact: bool) -> Iterator[Finding]:
    yield "the chat template", source.tokenizer.chat_template, result.tokenizer.chat_template
    for name, text in source.chats().items():
        yield f"rendering the {name} chat template", text, result.chats().get(name)
        if exact:
            yield "encoding a chat", *source.compare(result, markers, True, [text], add_special_tokens=False)
        elif source.finds_markers(text, markers):
            yield "a chat's markers", source.markers_in(text, markers), result.markers_in(text, markers)


def _decodings(source: Loaded, result: Loaded) -> Iterator[Finding]:
    """The same tokens through both decoders, so that it does not matter which of them encoding would choose."""
    a, b = source.words
    marked = (f"{a} {name} {b}" for name in source.sample(sorted(source.special), _MOST_MARKERS))
    for text in (f"{a} {b} .", f" {a}", *PROBES, *marked):
        spellings = (side.pieces(text) for side in (source, result))
        shared = (names for names in spellings if all(name in source.ids and name in result.ids for name in names))
        for names in islice(shared, 1):
            for skip in (False, True):
                yield f"decoding {text!r}", source.decode(names, skip), result.decode(names, skip)


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
