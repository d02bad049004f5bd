"""The `tokenizer` keys."""

from typing import Literal, Self

from pydantic import Field, model_validator

from tokengraft.pipeline.config.section import Count, Name, Positive, Section


class TokenizerSettings(Section):
    mode: Literal["replace", "adopt"] = "replace"
    vocab_size: Count | None = None
    origin: Name | None = Field(None, alias="from")
    supertokens: Literal[False] = False
    pretokenizer: Literal["auto", "source", "qwen35"] = "auto"
    sample_mb: Positive = 256

    @model_validator(mode="after")
    def _fits_mode(self) -> Self:
        if self.mode == "adopt" and self.origin is None:
            raise ValueError("mode adopt needs tokenizer.from; set it to a Hub id or a folder")
        if self.mode == "adopt" and self.vocab_size is not None:
            raise ValueError("mode adopt keeps the adopted tokenizer's size; remove tokenizer.vocab_size")
        if self.mode == "replace" and self.origin is not None:
            raise ValueError("tokenizer.from is only for adopting; set tokenizer.mode to adopt, or remove it")
        return self

    @property
    def size(self) -> int:
        return self.vocab_size or 8192
