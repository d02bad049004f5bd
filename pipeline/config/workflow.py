"""A whole workflow, and what follows from it for the initializers."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tokengraft.pipeline.config.catalog import EXPORTERS, METHODS, needs_of
from tokengraft.pipeline.config.section import Name, Section
from tokengraft.pipeline.config.stages import (
    AlignSettings,
    CorpusSettings,
    EvalSettings,
    InitSettings,
    TrainSettings,
    TranslatorSettings,
)
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json

log = logging.getLogger(__name__)

STAGES = ("corpus", "tokenizer", "align", "init", "train", "eval")
MODEL_KEYS = ("model", "tokenizer.from", "align.encoder", "train.teacher", "train.from")
"""Each names a folder or a Hub id."""
FILE_KEYS = ("tokenizer.words_file", "init.hypernetwork", "eval.labelled", "translation.test")
"""Each names one path. The corpus's keys, and eval.tasks, name several."""
_MENDS = {
    "corpus": "text in the new language; give --corpus",
    "parallel": "parallel text; set corpus.parallel",
    "donor": "a donor; adopt the tokenizer of a causal model with weights (tokenizer.from), with init.use_donor on",
    "hypernetwork": "one; train it with `tokengraft hypernetwork` and set init.hypernetwork to its folder",
}
_BASELINES = ("random", "mean")


class Workflow(Section):
    model: Name
    language: Name | None = None
    corpus: CorpusSettings = CorpusSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    translation: TranslatorSettings = TranslatorSettings()
    align: AlignSettings = AlignSettings()
    init: InitSettings = InitSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    export: list[Literal[*EXPORTERS]] = []  # type: ignore[valid-type]
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @property
    def unties(self) -> bool:
        """Whether `fitted` gives a tied model an LM head of its own, which `keep_size` rules out."""
        return self.init.untie and not self.tokenizer.keep_size

    @property
    def for_llama_cpp(self) -> bool:
        return any(EXPORTERS[name].llama_cpp for name in self.export)

    @property
    def generated_tokens(self) -> int:
        """An extension keeps every old token and needs text only to replay, unless that text is its corpus too."""
        if self.corpus.generated_tokens:
            return self.corpus.generated_tokens
        drops = self.tokenizer.keep_size or self.tokenizer.plans_for_speed
        only_replays = self.tokenizer.mode == "extend" and self.tokenizer.needs_corpus and not drops
        return 6144 if only_replays else 16384

    def in_mode(self, mode: str) -> "Workflow":
        return self.model_copy(update={"tokenizer": self.tokenizer.in_mode(mode)})

    def training(self, is_causal: bool) -> TrainSettings:
        """With `body` and `body_start` settled. Three settings promise the source's own states on the old tokens."""
        train, tokenizer = self.train, self.tokenizer
        is_kept = train.rows == "new" or tokenizer.read_only or tokenizer.mode == "prune"
        adapts = is_causal or bool(self.translation.like)
        body = train.body if train.body != "auto" else "lora" if adapts and not is_kept else "frozen"
        start = train.body_start if train.body_start is not None else 0.0 if adapts and body == "lora" else 0.5
        return train.model_copy(update={"body": body, "body_start": start})

    def with_tokens(self, tokens: int) -> "Workflow":
        return self.model_copy(update={"train": self.train.model_copy(update={"budget": tokens})})

    def select(self, *keys: str) -> dict[str, Any]:
        """The values at these dotted keys; a section's key stands for every key inside it."""
        return {key: value for key, value in dotted(self.model_dump(mode="json")).items() if within(key, keys)}


def check_stage(stage: str) -> None:
    if stage not in STAGES:
        raise InputError(f"There is no stage {stage!r}; choose from {', '.join(STAGES)}.")


def stages_until(last: str | None) -> tuple[str, ...]:
    return STAGES[: STAGES.index(last) + 1] if last else STAGES


def within(key: str, sections: Iterable[str]) -> bool:
    """Whether this dotted key is one of them, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def dotted(section: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def methods_to_run(settings: InitSettings, present: set[str]) -> list[str]:
    """The chosen method; for `auto`, its candidates, or else every method that applies but the baselines."""

    def lacking(method: str) -> list[str]:
        return [need for need in _MENDS if need in needs_of(method, settings.signals) and need not in present]

    if settings.method == "auto" and not settings.candidates:
        return [method for method in METHODS if method not in _BASELINES and not lacking(method)]
    named = list(dict.fromkeys(settings.candidates)) if settings.method == "auto" else [settings.method]
    for method in named:
        if needs := lacking(method):
            raise InputError(f"Method {method} needs {_MENDS[needs[0]]}, or choose another method.")
    return named


def embedding_rows(tokens: int, settings: InitSettings, adopted: Path | None = None) -> int:
    """An adopted model's padded size is kept, since a draft model's logits must be as wide as its target's."""
    if settings.embedding_rows is not None and settings.embedding_rows < tokens:
        raise InputError(
            f"init.embedding_rows is {settings.embedding_rows}, but the tokenizer has {tokens} tokens; raise it."
        )
    config = read_json(adopted / "config.json") if adopted else {}
    padded = (config.get("text_config") or config).get("vocab_size", tokens)
    if padded < tokens:
        log.warning(
            "The adopted model has %d embeddings for %d tokens, so the result cannot draft for it.", padded, tokens
        )
    rows = settings.embedding_rows or max(tokens, padded)
    return math.ceil(rows / settings.pad_to_multiple) * settings.pad_to_multiple
