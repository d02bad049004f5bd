"""A whole workflow."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokengraft.pipeline.config.align import AlignSettings
from tokengraft.pipeline.config.corpus import CorpusSettings
from tokengraft.pipeline.config.eval import EvalSettings
from tokengraft.pipeline.config.init import InitSettings
from tokengraft.pipeline.config.section import Name, Section
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.config.train import TrainSettings


class Workflow(Section):
    model: Name
    language: Name | None = None
    corpus: CorpusSettings = CorpusSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    align: AlignSettings = AlignSettings()
    init: InitSettings = InitSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    export: list[Literal["hf", "gguf", "vllm"]] = []
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @property
    def unties(self) -> bool:
        """Whether `fitted` gives a tied model a head of its own, which `keep_size` rules out."""
        return self.init.untie and not self.tokenizer.keep_size

    @property
    def generated_tokens(self) -> int:
        """An extension keeps every old token and needs text only to replay, unless that text is its corpus too."""
        only_replays = self.tokenizer.mode == "extend" and self.tokenizer.needs_corpus and not self.tokenizer.keep_size
        return self.corpus.generated_tokens or (6144 if only_replays else 16384)

    def in_mode(self, mode: str) -> "Workflow":
        return self.model_copy(update={"tokenizer": self.tokenizer.in_mode(mode)})

    def select(self, *keys: str) -> dict[str, Any]:
        """The values at these dotted keys; a section's key stands for every key inside it."""
        return {
            name: value
            for name, value in dotted(self.model_dump(mode="json")).items()
            if any(name == key or name.startswith(f"{key}.") for key in keys)
        }


def dotted(section: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
