"""How a translation model is told its languages: by codes, as NLLB, M2M100, mBART-50 and Marian are, or T5's prefix."""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from tokengraft.pipeline.config.stages import TranslatorSettings
from tokengraft.pipeline.hub.model_config import M2M100, MARIAN, MBART50, NLLB, translation_prefixes
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.vocab.editing import with_tokens
from tokengraft.pipeline.vocab.spm_files import CODES, other_side
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

LANGUAGES_FILE = "parallel-languages.json"
_CODES = CODES | {NLLB: re.compile(r"([a-z]{3}_[A-Z][a-z]{3})"), MBART50: re.compile(r"([a-z]{2,3}_[A-Z]{2})")}
_NEW_CODE = {MARIAN: ">>{}<<", M2M100: "__{}__", NLLB: "{}", MBART50: "{}", None: "<{}>"}
_EXAMPLE = {NLLB: "ukr_Cyrl", MBART50: "uk_UA"}
_ENGLISH, _FRENCH = ("en", "eng", "eng_Latn"), ("fr", "fra", "fra_Latn")
_LAST_WORD = re.compile(r"<?\w+>?(?=\W*$)")
_ADDED = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_SHOWN = 8

Table = dict[str, list[str]]
"""The same sentences in each of several languages."""


@dataclass(frozen=True)
class Direction:
    source: str
    target: str
    prompt: str = ""
    """What comes before each input."""
    forced: str = ""
    """The token that each output begins with."""
    is_new: bool = False

    @property
    def name(self) -> str:
        return f"{self.source} → {self.target}"


@dataclass(frozen=True)
class Languages:
    """A run's languages, by the user's names for them."""

    own: str
    """The one that the run is for."""
    pivot: str
    """Every direction leads from it or to it."""
    generated: list[str]
    """Those that no file gives, into which the source translates the pivot's sentences."""
    unwritten: list[str]
    """Those that no file gives and that the model only reads, as Marian does its inputs'."""
    directions: list[Direction]
    adds: bool = False
    """Whether `own` is new to the model."""
    code: str = ""
    """Its new token. Marian needs none to read a language."""
    like: str = ""
    """The source's marker of the related language, if it has one."""

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (stored := read_json(folder / LANGUAGES_FILE)):
            return None
        stored["directions"] = [Direction(**one) for one in stored["directions"]]
        return cls(**stored)

    def save(self, folder: Path) -> None:
        write_json(folder / LANGUAGES_FILE, asdict(self))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.pivot, self.own, *self.generated, *self.unwritten]))

    def for_source(self) -> "Languages":
        """The source takes a new language for the related one."""

        def stand_in(text: str) -> str:
            return text.replace(self.code, self.like) if self.code else text

        directions = [replace(one, prompt=stand_in(one.prompt), forced=stand_in(one.forced)) for one in self.directions]
        return replace(self, directions=directions)

    def within(self, table: Table) -> list[Direction]:
        return [one for one in self.directions if one.source in table and one.target in table]

    def side(self, vocabulary: Vocabulary, language: str) -> Vocabulary:
        """The one that cuts this language's text."""
        is_output = not any(one.source == language for one in self.directions)
        return vocabulary if is_output == bool(vocabulary.options.get("is_output")) else other_side(vocabulary)


class Framer:
    """The ids that the model's own tokenizer class gives for a direction's inputs, and for its labels."""

    def __init__(self, vocabulary: Vocabulary, limit: int) -> None:
        self.vocabulary, self.limit, self._reader = vocabulary, limit, vocabulary.marker_reader()

    @cached_property
    def _output_side(self) -> Vocabulary:
        return other_side(self.vocabulary)

    def inputs(self, direction: Direction, texts: Sequence[str]) -> list[np.ndarray]:
        return self._framed(direction.prompt, self.vocabulary.encode(texts))

    def labels(self, direction: Direction, texts: Sequence[str]) -> list[np.ndarray]:
        return self._framed(direction.forced, self._output_side.encode(texts))

    def _framed(self, opening: str, texts: list[np.ndarray]) -> list[np.ndarray]:
        before = np.array(self._reader.encode(opening, add_special_tokens=False).ids, np.int64)
        return [np.append(np.append(before, ids)[: self.limit - 1], self.vocabulary.end) for ids in texts]


def with_code(base: Vocabulary, code: str) -> Vocabulary:
    grown = with_tokens(base, [code]).definition
    added = [*grown["added_tokens"], _ADDED | {"id": len(base), "content": code}]
    result = base.redefined(grown | {"added_tokens": added})
    result.options = base.options | {"additional_special_tokens": [*base.listed_tokens, code]}
    return result


def declare_prefixes(languages: Languages, folder: Path) -> None:
    """T5's config lists its directions, so a new one joins them."""
    config = read_json(folder / "config.json")
    if languages.adds and translation_prefixes(config):
        new = (one for one in languages.directions if one.is_new)
        tasks = {f"translation_{one.source}_to_{one.target}": {"prefix": f"{one.prompt} "} for one in new}
        write_json(folder / "config.json", config | {"task_specific_params": config["task_specific_params"] | tasks})


def find_languages(
    vocabulary: Vocabulary,
    config: Json,
    settings: TranslatorSettings,
    language: str | None,
    pair: tuple[str, str] | None,
    listed: Sequence[str] = (),
) -> Languages:
    """`config` is the model's. `pair` names the columns of corpus.parallel, and `listed` the corpus's languages."""
    model = _Codes(vocabulary, translation_prefixes(config), settings.codes)
    if not (model.kind or model.prefixes):
        raise InputError(
            "This model has neither language codes nor translation prefixes; remove the translation keys, or choose "
            "an NLLB, M2M100, mBART-50, Marian or T5 model."
        )
    own = pair[1] if pair else language or next(iter(listed), None) or model.assumed_source()
    if settings.like and not (pair or language or listed):
        raise InputError("translation.like does not say which language is new; give --language.")
    if pair and pair[0] == own:
        raise InputError(f"corpus.parallel would translate {own} into itself; set its source and target columns.")
    if settings.like and model.knows(own):
        raise InputError(f"The model has {own} already; remove translation.like, or name another language.")
    kept = [settings.like, *settings.keep] if pair and settings.like else settings.keep
    others = [name for name in dict.fromkeys([*(pair or ()), *listed, *kept]) if name != own]
    others = others or [model.assumed_target(own)]
    known_as = {name: name for name in others} | {own: settings.like or own}
    for name, known in known_as.items():
        model.require(known, may_add=name == own and not settings.like)

    def between(pivot: str) -> list[Direction]:
        ends = (way for other in known_as if other != pivot for way in ((pivot, other), (other, pivot)))
        routes = ((a, b, model.route(known_as[a], known_as[b])) for a, b in ends)
        return [Direction(a, b, *route, bool(settings.like) and own in (a, b)) for a, b, route in routes if route]

    # Only the corpus's own languages have sentences to start from.
    starts = [name for name in listed or [own] if any(one.source == name for one in between(name))]
    pivot = pair[0] if pair else own if own in starts or not starts else starts[0]
    directions = between(pivot)
    written, read = {one.target for one in directions}, {one.source for one in directions}
    for name in known_as:
        if name not in written | read or (not pair and pivot not in read):
            raise InputError(
                f"The model translates only {model.described}, and these languages are {', '.join(known_as.values())}. "
                "Give corpus.parallel in such a direction, or text in a language that it translates from."
            )
    absent = [name for name in known_as if name not in (pair or [pivot])]
    generated, unwritten = (
        [name for name in absent if (name in written) == is_written] for is_written in (True, False)
    )
    directions.sort(key=lambda one: own not in (one.source, one.target))
    found = Languages(own, pivot, generated, unwritten, directions)
    return model.with_new(found, settings.like) if settings.like else found


class _Codes:
    """What a model calls its languages, and what it is given for each direction."""

    def __init__(self, vocabulary: Vocabulary, prefixes: dict[tuple[str, str], str], given: dict[str, str]) -> None:
        self.vocabulary, self.prefixes, self.given = vocabulary, prefixes, given
        self.kind, options = vocabulary.translator_class, vocabulary.options
        names = (vocabulary.names[i] for i in vocabulary.added)
        matches = map(_CODES[self.kind].fullmatch, names) if self.kind else ()
        self.markers = {found[1]: found[0] for found in matches if found}
        """By code."""
        self.reads, self.writes = (options.get(f"{side}_lang") for side in ("source", "target"))
        if self.kind == MARIAN and not self.markers:
            self.reads, self.writes = self.reads or "source", self.writes or "target"
        # Marian's config may name a group of languages, such as `mul`, whose members it does not list.
        self.reads_any = self.kind == MARIAN and len(self.reads or "") != 2 and self.reads not in ("eng", "source")
        unmarked = (self.reads, self.writes, *(name for ends in prefixes for name in ends))
        self.codes = list(dict.fromkeys([*self.markers, *filter(None, unmarked)]))

    @property
    def described(self) -> str:
        if self.kind == MARIAN:
            return f"{self.reads or 'its input languages'} → {', '.join([*self.markers][:_SHOWN]) or self.writes}"
        return ", ".join(f"{a} → {b}" for a, b in self.prefixes) or "from one language into another"

    def code(self, name: str) -> str | None:
        name = self.given.get(name, name)
        aliases = [name, *(_ENGLISH if name in _ENGLISH else ())]
        aliases += [code for code in self.codes if self.kind == MBART50 and code.startswith(f"{name}_")]
        return next((code for code in aliases if code in self.codes), None)

    def knows(self, name: str) -> bool:
        return self.code(name) is not None

    def require(self, name: str, may_add: bool) -> None:
        if self.knows(name) or self.reads_any:
            return
        near = [code for code in self.codes if code[:2] == name[:2].lower()] or self.codes
        adding = ", or to add the language, set translation.like to a related one" * may_add
        raise InputError(
            f"The model has no language {self.given.get(name, name)}; set translation.codes.{name} to its code, such "
            f"as {', '.join(near[:_SHOWN])}{adding}."
        )

    def assumed_source(self) -> str:
        fallback = next(iter(self.prefixes), ["en"])[0]
        name = self.reads or self.vocabulary.options.get("src_lang") or fallback
        log.warning("The corpus is taken to be in %s, the model's default; give --language if it is not.", name)
        return name

    def assumed_target(self, own: str) -> str:
        usual = (self.vocabulary.options.get("tgt_lang"), "en", self.writes, *_FRENCH, *self.codes)
        name = next(name for name in usual if name and self.code(name) not in (None, self.code(own)))
        if name not in ("en", self.writes):
            log.warning("Only %s is checked and kept beside %s; set translation.keep to your languages.", name, own)
        return name

    def route(self, source: str, target: str) -> tuple[str, str] | None:
        """The prompt and the forced token."""
        a, b = self.code(source), self.code(target)
        if b is None or a == b:
            return None
        if self.kind == MARIAN:
            is_read = a == self.reads or (self.reads_any and a != self.writes)
            return (self.markers.get(b, ""), "") if is_read and (b in self.markers or b == self.writes) else None
        if self.kind:
            return self.markers[str(a)], self.markers[b]
        return (prefix.strip(), "") if (prefix := self.prefixes.get((str(a), b))) else None

    def with_new(self, languages: Languages, like: str) -> Languages:
        """Its directions were the related language's."""
        own, new = languages.own, [one for one in languages.directions if one.is_new]
        if self.kind in (MARIAN, None) and all(one.source == own for one in new):
            return replace(languages, adds=True)
        code = _NEW_CODE[self.kind].format(self.given.get(own, own))
        if self.kind and not _CODES[self.kind].fullmatch(code):
            raise InputError(
                f"This model's language codes look like {_EXAMPLE[self.kind]}, and {code} does not; "
                f"set translation.codes.{own} to a new one that does."
            )
        if self.vocabulary.tokenizer.token_to_id(code) is not None:
            raise InputError(f"The model has a token {code} already; set translation.codes.{own} to another code.")
        marker = self.markers.get(str(self.code(like)), "")
        if not self.kind:  # T5's prefix ends in the name of the language
            marker = _LAST_WORD.findall(next(one.prompt for one in new if one.target == own))[0]

        def marked(one: Direction) -> Direction:
            if not one.is_new or (not self.kind and one.source == own):
                return one
            if self.kind in (MARIAN, None):
                return replace(one, prompt=code if self.kind else code.join(one.prompt.rsplit(marker, 1)))
            return replace(one, prompt=code) if one.source == own else replace(one, forced=code)

        return replace(languages, directions=list(map(marked, languages.directions)), adds=True, code=code, like=marker)
