"""The `tokenizer` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokengraft.pipeline.config.section import Name, Positive, Section

DEFAULT_MAX_LOSS = 0.05
"""The rise in bits per byte that passes `check`."""
DEARER_ANSWERS = 0.15
"""The rise in the cost of answers that passes `check`. It is a share of the source's bits per byte on plain text, so
that it suits any script. docs/evaluation.md derives it from F1."""


def _size(given: Any) -> Any:
    """Checked here, so that a bad value gets one message rather than one for each side of the union."""
    if given is None or given == "auto":
        return "auto"
    if isinstance(given, bool) or not str(given).isdecimal() or int(given) < 1:
        raise ValueError(f"{given!r} is no size; give a positive whole number or auto")
    return int(given)


class TokenizerSettings(Section):
    mode: Literal["replace", "extend", "prune", "adopt", "auto"] = "auto"
    vocab_size: Annotated[int | Literal["auto"], BeforeValidator(_size)] = "auto"
    origin: Name | None = Field(default=None, alias="from")
    algorithm: Literal["bpe", "unigram", "wordpiece"] = "bpe"
    supertokens: Literal[False, True, "superbpe", "chunks"] = False
    pretokenizer: Literal["auto", "source", "marks", "qwen35"] = "auto"
    words: list[Name] = []
    """For `extend`: words that must each become one token."""
    words_file: Name | None = None
    """For `extend`: a glossary, whose terms each become one token."""
    keep_size: bool = False
    """For `extend`: prune as many tokens as are added."""
    read_only: bool = False
    """For `extend`: new tokens are read and never written."""
    reading_share: Annotated[float, Field(ge=0, le=1)] | None = None
    """For `extend`: drop and add tokens for the most speed, where this share of the source's time goes to prompts."""
    keep_characters: bool = False
    """For `prune`: keep every character, even of scripts that the corpus never uses."""
    max_loss: Annotated[float, Field(ge=0, lt=1)] | None = None
    """For `extend`: save the most tokens for at most this rise in bits per byte. `vocab_size` is then a ceiling."""
    priced_tokens: Annotated[int, Field(ge=256)] = 16384
    """How much text the source scores, to tell what each merge costs it."""
    parity: bool = False
    """Of several languages, give each merge to the one that is worst off."""
    sample_mb: Positive = 32

    @model_validator(mode="after")
    def _fits_mode(self) -> Self:
        if self.mode == "adopt" and self.origin is None:
            raise ValueError("mode adopt needs tokenizer.from; set it to a Hub id or a folder")
        if self.mode in ("adopt", "auto") and self.origin and self.size is not None:
            raise ValueError("mode adopt keeps the adopted tokenizer's size; remove tokenizer.vocab_size")
        if self.mode == "auto" and not self.modes:
            keys = " and ".join(f"tokenizer.{key}" for key in self._limits())
            raise ValueError(f"no mode that auto chooses from takes {keys}; name a mode, or remove a key")
        for key, modes in self._limits().items():
            if self.mode not in (*modes, "auto"):
                raise ValueError(
                    f"tokenizer.{key} does nothing in mode {self.mode}; "
                    f"set tokenizer.mode to {' or '.join(modes)}, or remove it"
                )
        if self.max_loss is not None and self.only_listed:
            raise ValueError("tokenizer.words alone leaves max_loss nothing to choose; give tokenizer.vocab_size too")
        if self.read_only and (self.keep_size or self.max_loss is not None):
            key = "keep_size drops tokens that the model writes" if self.keep_size else "max_loss concerns generation"
            raise ValueError(f"tokenizer.{key}, which read_only leaves as it was; remove one of them")
        planned = ("size", "keep_size", "read_only", "words", "words_file", "supertokens")
        if self.plans_for_speed and (fixed := next((key for key in planned if getattr(self, key)), None)):
            raise ValueError(
                "reading_share chooses the whole vocabulary, and tokenizer.max_loss how far it goes; "
                f"remove tokenizer.{'vocab_size' if fixed == 'size' else fixed}"
            )
        if self.words_file and self.supertokens:
            raise ValueError("supertokens would cut text without regard to tokenizer.words_file; remove one of them")
        if self.supertokens and self.algorithm != "bpe":
            raise ValueError(f"supertokens are BPE merges, which {self.algorithm} has not; set the algorithm to bpe")
        if self.algorithm == "wordpiece" and self.pretokenizer != "auto":
            raise ValueError("wordpiece always cuts at spaces and punctuation; remove tokenizer.pretokenizer")
        if self.algorithm == "unigram" and self.parity:
            raise ValueError("parity shares out merges, which unigram has not; set the algorithm to bpe")
        return self

    def _limits(self) -> dict[str, tuple[str, ...]]:
        """The modes that each key which is set works in."""
        learning = ("replace", "extend")
        keys = (
            ("from", self.origin is not None, ("adopt",)),
            ("algorithm", self.algorithm != "bpe", ("replace",)),
            ("supertokens", self.supertokens, learning),
            ("pretokenizer", self.pretokenizer not in ("auto", "source"), learning),
            ("parity", self.parity, learning),
            ("words", self.words, ("extend",)),
            ("words_file", self.words_file, ("extend",)),
            ("max_loss", self.max_loss is not None, ("extend",)),
            ("keep_characters", self.keep_characters, ("prune",)),
            ("keep_size", self.keep_size, ("extend",)),
            ("read_only", self.read_only, ("extend",)),
            ("reading_share", self.plans_for_speed, ("extend",)),
        )
        return {key: modes for key, is_set, modes in keys if is_set}

    @property
    def modes(self) -> list[str]:
        """Those that `auto` may choose, given the other keys. The first stands in until it has chosen."""
        # A size may be too small for `extend`, but any size suits `replace`.
        modes = ("extend", "replace", "prune") if self.size is None else ("replace", "extend", "prune")
        return [mode for mode in (["adopt"] if self.origin else modes) if self._allows(mode)]

    def _allows(self, mode: str) -> bool:
        return all(mode in own for own in self._limits().values())

    @property
    def needs_forecast(self) -> bool:
        """For `auto`: whether the choice depends on the model or the corpus, as `replace` always does."""
        return len(self.modes) > 1 or self.modes == ["replace"]

    @property
    def needs_corpus(self) -> bool:
        return not (self.origin or self.only_listed)

    def in_mode(self, mode: str) -> Self:
        return self.model_copy(update={"mode": mode})

    @property
    def size(self) -> int | None:
        """None for `auto`."""
        return None if self.vocab_size == "auto" else self.vocab_size

    @property
    def plans_for_speed(self) -> bool:
        return self.reading_share is not None

    @property
    def silencing_key(self) -> str | None:
        """The key that is set, if any, by which tokens may become read-only."""
        return "tokenizer.read_only" if self.read_only else "tokenizer.reading_share" if self.plans_for_speed else None

    @property
    def only_listed(self) -> bool:
        """Whether the listed words are all that is added."""
        return bool(self.words or self.words_file) and self.size is None

    @property
    def loss_limit(self) -> float | None:
        """What a causal model's extension may lose, if that is what sizes it."""
        is_automatic = self.mode == "extend" and self.weighs_merge_costs and self.size is None
        return DEFAULT_MAX_LOSS if is_automatic and self.max_loss is None else self.max_loss

    @property
    def is_filled_by_frequency(self) -> bool:
        """At a given size, cheaper merges save too little to be chosen. Costs then only forecast the loss."""
        return self.size is not None and self.max_loss is None and not self.supertokens

    @property
    def weighs_merge_costs(self) -> bool:
        """Whether what merges cost the model is measured, where that is a causal one."""
        return (self.mode == "extend" or bool(self.supertokens)) and not (self.only_listed or self.read_only)
