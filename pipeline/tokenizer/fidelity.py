"""The tokenizer stage's check of its own result against what AutoTokenizer gives for the source."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from tokengraft.pipeline.checkpoint.surgery import PROBES
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.tokenizer.adopt import MODEL_OPTIONS, frames, translated_frames
from tokengraft.pipeline.tokenizer.replace import carried_markers
from tokengraft.pipeline.vocab.chat import template_markers
from tokengraft.pipeline.vocab.files import load_tokenizer, load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer

_Finding = tuple[str, object, object]
"""What was compared, what it should be, and what the result gives."""
_Segments = list[tuple[object, ...]]
"""An input's parts in order: a marker's name or a stretch of text's bytes, then its mask and type id if returned."""
_UNFRAMED = {"add_special_tokens": False, "return_token_type_ids": False, "return_attention_mask": True}
_MOST_MARKERS = 64
_SHOWN_CHARACTERS = 60


class Unfaithful(RuntimeError):
    """The new tokenizer differs from the source's in a way that its mode does not explain."""


def check_fidelity(source_folder: Path, adopted_folder: Path | None, out: Path, settings: TokenizerSettings) -> None:
    """Loads all sides as a user would, and raises at the first difference."""
    source, result = _Loaded(source_folder), _Loaded(out)
    if adopted_folder:
        findings = _adopted(source, _Loaded(adopted_folder), result)
    else:
        findings = _derived(source, result, settings)
    for subject, expected, found in findings:
        if expected != found:
            raise Unfaithful(
                f"The new tokenizer differs in {subject}: {_short(found)} where {_short(expected)} is expected; "
                "report this bug in tokengraft"
            )


class _Loaded:
    """A folder's tokenizer as AutoTokenizer gives it to a user, with `vocabulary` to tell what its ids spell."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer, self.vocabulary = load_tokenizer(folder)[0], load_vocabulary(folder)
        self.ids: dict[str, int] = self.tokenizer.get_vocab()
        added = [token for _, token in sorted(self.tokenizer.added_tokens_decoder.items())]
        self.markers: list[str] = [token.content for token in added]
        self.special: set[str] = {token.content for token in added if token.special}
        self.unknown = None if self.vocabulary.unknown is None else self.vocabulary.names[self.vocabulary.unknown]

    @cached_property
    def words(self) -> tuple[str, str]:
        """Two words that this tokenizer can write, whatever its script."""
        vocabulary = self.vocabulary
        texts = (token.decode(errors="replace").strip() for token in vocabulary.tokens)
        words = (word for word in texts if word.isalpha() and word == word.lower() and self.is_plain(word))
        writable = (word for word in words if self._writes(word) and self._writes(f"{word} {word}"))
        first, second, *_ = (*islice(writable, 2), "a", "b")
        return first, second

    def _writes(self, text: str) -> bool:
        return self.vocabulary.decode(self.vocabulary.encode([text])[0]).replace(" ", "") == text.replace(" ", "")

    def is_plain(self, text: str) -> bool:
        """Whether the text spells no special token."""
        return not any(name in text for name in self.special)

    def sample(self, markers: Sequence[str], count: int) -> list[str]:
        """Those with a role, and about `count` of the others: Llama 3 reserves hundreds."""
        with_role = set(self.tokenizer.special_tokens_map.values())
        return list(dict.fromkeys([*(m for m in markers if m in with_role), *markers[:: len(markers) // count + 1]]))

    def pieces(self, text: str) -> list[str]:
        """As a batch, since Code Llama's class takes a single text that spells <FILL_ME> for a gap to fill."""
        (ids,) = self.tokenizer([text], add_special_tokens=False, verbose=False).input_ids
        return [self.vocabulary.names[i] for i in ids]

    def markers_in(self, text: str, markers: Collection[str]) -> list[str]:
        return [name for name in self.pieces(text) if name in markers and name != self.unknown]

    def opens_with_space(self) -> bool:
        return self.vocabulary.tokens[self.ids[self.pieces(self.words[0])[0]]].startswith(b" ")

    def finds_markers(self, text: str, markers: Collection[str]) -> bool:
        found = self.markers_in(text, markers)
        return all(found.count(name) == text.count(name) for name in markers if name in text)

    def reads_space_before(self, marker: str) -> bool:
        word = self.words[0]
        has_space = self.pieces(f"{word} {marker}") != [*self.pieces(word), marker]
        return has_space and not self.tokenizer.split_special_tokens

    def chats(self) -> dict[str, str]:
        """A conversation under each template that accepts it."""
        templates = self.tokenizer.chat_template or {}
        turns = zip(("user", "assistant", "user"), self.words * 2, strict=False)
        messages = [{"role": role, "content": word} for role, word in turns]
        rendered = {}
        for name, template in (templates if isinstance(templates, dict) else {"default": templates}).items():
            with suppress(Exception):  # a template may raise anything, as one that needs tools does
                rendered[name] = self.tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, add_generation_prompt=True
                )
        return rendered

    def decode(self, names: Sequence[str], skip_special_tokens: bool) -> str:
        return self.tokenizer.decode([self.ids[name] for name in names], skip_special_tokens=skip_special_tokens)

    def compare(
        self, other: "_Loaded", markers: Collection[str], exact: bool, *texts: list[str], **options: Any
    ) -> tuple[list[_Segments], list[_Segments]]:
        """Both tokenizers' segments of a batch. Unless `exact`, any stretch of text is like any other."""
        sides = [(side, side.tokenizer(*texts, verbose=False, **options)) for side in (self, other)]
        unknown = {self.unknown, other.unknown}
        used = {side.vocabulary.names[i] for side, batch in sides for ids in batch["input_ids"] for i in ids}
        # The other may have gained the bytes and characters that this one drops.
        exact = exact and not unknown & used and self._keeps("".join(text for part in texts for text in part), other)
        named = (set(markers) - unknown) & used
        expected, found = ([side._segments(row, named, exact) for row in _rows(batch)] for side, batch in sides)
        return expected, found

    def _keeps(self, text: str, other: "_Loaded") -> bool:
        spelled = set(self.vocabulary.spelling.to_name(text.encode()))
        return not any(name in other.ids and name not in self.ids for name in spelled)

    def _segments(self, columns: Sequence[Sequence[int]], markers: Collection[str], exact: bool) -> _Segments:
        names, tokens = self.vocabulary.names, self.vocabulary.tokens
        has_mask = "attention_mask" in self.tokenizer.model_input_names
        segments: _Segments = []
        for (is_marker, *rest), run in groupby(zip(*columns, strict=True), lambda t: (names[t[0]] in markers, *t[1:])):
            ids = [token[0] for token in run]
            text = b"".join(tokens[i] for i in ids)
            if is_marker:  # how much padding there is depends on how the longest text is cut
                is_padding = rest[0] == 0 if has_mask else self.tokenizer.pad_token_id in ids
                segments += [(names[i], *rest) for i in (dict.fromkeys(ids) if is_padding else ids)]
            elif exact or text.strip():
                segments.append((text if exact else b"text", *rest))
        return segments


def _derived(source: _Loaded, result: _Loaded, settings: TokenizerSettings) -> Iterator[_Finding]:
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
    if settings.mode == "extend" and not settings.plans_for_speed:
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


def _adopted(source: _Loaded, adopted: _Loaded, result: _Loaded) -> Iterator[_Finding]:
    """The tokens are the adopted tokenizer's, and what surrounds them is the source's."""
    yield from _settings(source, result, MODEL_OPTIONS)
    yield from _settings(adopted, result, ("split_special_tokens",))
    yield from _tokens(adopted, result, adopted.markers)
    yield from _ids(adopted, result, every=True)
    framed = translated_frames(source.vocabulary, result.vocabulary)
    yield "the tokens around a text", framed, frames(result.tokenizer.backend_tokenizer)
    mask = result.tokenizer.mask_token
    yield from _encodings(adopted, result, [name for name in adopted.markers if name != mask], True, framed=False)
    if mask and (own := source.tokenizer.mask_token) and not source.reads_space_before(own):
        yield f"reading a space before {mask}", False, result.reads_space_before(mask)
    if all(name in result.ids for name in template_markers(source.vocabulary)):
        template = source.tokenizer.chat_template or adopted.tokenizer.chat_template
        yield "the chat template", template, result.tokenizer.chat_template
    yield from _decodings(adopted, result)


def _settings(source: _Loaded, result: _Loaded, keys: Sequence[str]) -> Iterator[_Finding]:
    for key in keys:
        yield key, getattr(source.tokenizer, key), getattr(result.tokenizer, key)


def _tokens(source: _Loaded, result: _Loaded, markers: Sequence[str]) -> Iterator[_Finding]:
    yield "the added tokens that it lacks", [], sorted(set(markers) - set(result.markers))
    yield "the special tokens that it lacks", [], sorted(source.special - result.special)
    unlisted = set(source.tokenizer.all_special_tokens) - {"", *result.tokenizer.all_special_tokens}
    yield "the listed special tokens that it lacks", [], sorted(unlisted)


def _ids(source: _Loaded, result: _Loaded, every: bool) -> Iterator[_Finding]:
    for name in {name for name, _ in source.ids.items() - result.ids.items()}:
        if every or name in result.ids:
            yield f"the id of {name!r}", source.ids[name], result.ids.get(name)


def _encodings(
    source: _Loaded, result: _Loaded, markers: Sequence[str], exact: bool, framed: bool
) -> Iterator[_Finding]:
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


def _chats(source: _Loaded, result: _Loaded, markers: Sequence[str], exact: bool) -> Iterator[_Finding]:
    yield "the chat template", source.tokenizer.chat_template, result.tokenizer.chat_template
    for name, text in source.chats().items():
        yield f"rendering the {name} chat template", text, result.chats().get(name)
        if exact:
            yield "encoding a chat", *source.compare(result, markers, True, [text], add_special_tokens=False)
        elif source.finds_markers(text, markers):
            yield "a chat's markers", source.markers_in(text, markers), result.markers_in(text, markers)


def _decodings(source: _Loaded, result: _Loaded) -> Iterator[_Finding]:
    """The same tokens through both decoders, so that it does not matter which of them encoding would choose."""
    a, b = source.words
    marked = (f"{a} {name} {b}" for name in source.sample(sorted(source.special), _MOST_MARKERS))
    for text in (f"{a} {b} .", f" {a}", *PROBES, *marked):
        spellings = (side.pieces(text) for side in (source, result))
        shared = (names for names in spellings if all(name in source.ids and name in result.ids for name in names))
        for names in islice(shared, 1):
            for skip in (False, True):
                yield f"decoding {text!r}", source.decode(names, skip), result.decode(names, skip)


def _rows(batch: Any) -> Iterator[tuple[list[int], ...]]:
    """Each input's ids, then its mask and type ids where the batch has them."""
    return zip(batch["input_ids"], *(batch[key] for key in sorted(batch) if key != "input_ids"), strict=True)


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
