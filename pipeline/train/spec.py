"""What one training run starts from and where it writes. It travels to worker processes as JSON, and needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from pydantic import BaseModel

from tokengraft.pipeline.config.stages import READ_PER_TRAINED, TrainSettings
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.files import read_json

if TYPE_CHECKING:
    import numpy as np

    from tokengraft.pipeline.align.signal import TokenizerPair
    from tokengraft.pipeline.data.token_files import TokenFiles
    from tokengraft.pipeline.data.windows import Windows
    from tokengraft.pipeline.vocab.vocabulary import Vocabulary

LOSSES = "losses.json"
# A base model is there to predict text, so more of its windows stay prose.
_CHAT_DRILLS, _BASE_DRILLS = 0.75, 0.35
# Read-only tokens are never predicted, so prose teaches them nothing that a passage does not.
_QUOTED, _QUOTED_IF_READ_ONLY = 0.4, 0.8
# Their answers are crude, so a large budget has no more of them than it takes to learn to copy and stop.
_ASKED, _MOST_QUESTIONS = 0.25, 96
_TOKENS_PER_ADDED, _MOST_DRILLED = 16, 16384


class Passes(NamedTuple):
    """What one token costs a phase, counted in forward passes."""

    backbone: float
    lm_head: float


DISTILLING, FITTING_HEAD, TRAINING = "distilling embeddings", "fitting the LM head", "training"
# A frozen backbone is passed once in each direction. The LM head has the teacher's logits, and its own gradient.
PASSES = {DISTILLING: Passes(2 / 3, 0), FITTING_HEAD: Passes(0, 4), TRAINING: Passes(2, 5)}
SOFTMAX_TOKENS = 8192
"""Of the tokens whose rows of the LM head are not trained, about so many get a logit in a step."""


class Validation(TypedDict, total=False):
    """As LOSSES lists them. It has one of the two scores."""

    step: int
    tokens: int
    bits_per_byte: float
    divergence: float
    """From the teacher, where the text is not predicted."""
    taught: float
    """The weighted losses that judge. A student may come nearer to its teacher while it predicts the text worse."""
    doubtful: bool
    """These weights were not shown better than the start, whatever their score. They are not kept."""


def plain_score(point: Validation) -> float:
    return point["divergence"] if "divergence" in point else point["bits_per_byte"]


def latest_checkpoint(folder: Path) -> int | None:
    """The step at which training would resume."""
    return max((int(path.name.removeprefix("step-")) for path in folder.glob("step-*")), default=None)


class TrainingSpec(BaseModel):
    settings: TrainSettings
    mode: str
    """The tokenizer's."""
    retain_share: float
    device: str
    precision: str
    seed: int
    start: Path
    """The initialized model."""
    source: Path
    """The model before the transplant."""
    tokens: Path
    """Token files, under `start`'s tokenizer."""
    out: Path
    checkpoints: Path
    tracker_folder: Path
    earlier: Path | None = None
    """A trained model with `start`'s vocabulary, to go on from instead."""
    earlier_seed: int = 0
    """From its weights' fingerprint, which the teacher cache's key holds too."""
    teacher: Path | None = None
    teacher_cache: Path | None = None
    """The source's. Without it, the source does not teach."""
    sampled: Path | None = None
    """Tokenizers and word counts. With them, a hypernetwork is trained and not a model."""
    read_only: bool = False
    start_text: str | None = None
    """See `Vocabulary.starting_with`."""
    keep_model: bool = True
    """If not, only the losses are written."""

    def tokenizer_pair(self) -> "TokenizerPair":
        from tokengraft.pipeline.align.signal import TokenizerPair
        from tokengraft.pipeline.vocab.files import load_vocabulary

        source, target = (
            load_vocabulary(folder).starting_with(self.start_text) for folder in (self.source, self.start)
        )
        settings = Workflow(model=str(self.source), device=self.device, seed=self.seed).in_mode(self.mode)
        return TokenizerPair(source, target, settings.model_copy(update={"precision": self.precision}))

    def windows(
        self,
        files: "TokenFiles",
        vocabulary: "Vocabulary",
        longest: int,
        added: int = 0,
        unmerge: "Callable[[np.ndarray], np.ndarray] | None" = None,
    ) -> "Windows":
        """Going on from an earlier run, it reads other windows than that run did.

        `added` counts the tokens of an extension that the source teaches. The fewer they are, the sooner prose has
        taught them, and the more of the budget goes to copying them. `unmerge` takes read-only tokens apart.
        """
        from tokengraft.pipeline.data.windows import Mix, Windows

        length = min(self.settings.sequence_length, longest)
        # A head that is fitted anew must learn again to take turns and stop.
        mix = Mix(chats=0.4 if self.mode in ("replace", "adopt") else 0.2, with_prompts=bool(added and unmerge))
        mix = mix._replace(as_generated=unmerge) if unmerge else mix
        if self.settings.repeated_spans and (added or unmerge):
            # A drill is no text to learn from, and copying is soon learned, so a large budget has them only at first.
            drilled = min(self.settings.reading_size // READ_PER_TRAINED, _MOST_DRILLED)
            spare = max(0, 1 - _TOKENS_PER_ADDED * added / max(1, drilled)) if added else 0
            quoted = [_QUOTED] * bool(added) + [_QUOTED_IF_READ_ONLY] * bool(unmerge)
            mix = mix._replace(
                questions=min(_ASKED, _MOST_QUESTIONS / self.windows_in_budget(length)) * vocabulary.is_chat,
                drills=spare * (_CHAT_DRILLS if vocabulary.is_chat else _BASE_DRILLS),
                drills_until=drilled // length,
                quotes=sum(quoted) / len(quoted),
            )
        return Windows(files, vocabulary, length, self.settings, self.retain_share, self.seed + self.earlier_seed, mix)

    def windows_in_budget(self, length: int) -> int:
        """Rounded down, so that the budget is never overspent."""
        return max(1, self.settings.tokens // length)

    def earlier_steps(self) -> int:
        return read_json(self.earlier / LOSSES).get("steps_in_all", 1) if self.earlier else 0

    def earlier_tokens(self) -> int:
        return read_json(self.earlier / LOSSES).get("tokens_in_all", 0) if self.earlier else 0
