"""A hypernetwork as it is stored, and the check that a model is its source or a fine-tune of that."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.config.hypernetwork import CONFIG, FORMAT, WEIGHTS, WORDS, read_config
from tokengraft.pipeline.init.hypernetwork.composer import Composer
from tokengraft.pipeline.init.hypernetwork.word_counts import WordCounts
from tokengraft.pipeline.model.products import use_fast_products
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SKETCHED_ROWS = 64
# Fine-tuning leaves rows pointing as they did; separate pretraining runs share no directions.
_LEAST_SIMILARITY = 0.5


@dataclass(frozen=True)
class Hypernetwork:
    folder: Path
    config: Json
    composer: Composer
    sketch: Tensor
    """A few of the source's rows, to know it by."""

    @classmethod
    def load(cls, folder: Path) -> "Hypernetwork":
        config = read_config(folder)
        try:
            tensors = load_file(folder / WEIGHTS)
            sketch = tensors.pop("sketch")
            composer = Composer({name: part for name, part in tensors.items() if "." not in name})
            composer.load_state_dict(tensors)
        except (SafetensorError, OSError, KeyError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{folder / WEIGHTS} is damaged ({first_line(error)}); copy it again, or train the hypernetwork again."
            ) from error
        use_fast_products(composer)
        return cls(folder, config, composer.requires_grad_(False), sketch)

    def word_counts(self) -> WordCounts:
        if (stored := read_json(self.folder / WORDS)).keys() != {"words", "counts"}:
            raise InputError(f"{self.folder / WORDS} is missing or was edited; copy the hypernetwork again.")
        return WordCounts(**stored)

    def check_tokens(self, vocabulary: Vocabulary) -> None:
        if _digest(vocabulary, self.config["tokens"]) != self.config["tokens_sha256"]:
            raise self._refusal("has another tokenizer")

    def check_head(self, stays_tied: bool) -> None:
        """For a language model that is to write the new tokens."""
        if not self.composer.has_head:
            raise self._refusal("has a head, for which that one gives no rows")
        if stays_tied:
            raise InputError(
                "A hypernetwork gives the head its own rows, but this model is to stay tied; use init.method fitted."
            )

    def check_rows(self, table: Tensor) -> None:
        """`table` is the input embedding of a model that has passed `check_tokens`."""
        theirs = table[_sketched(self.config["tokens"])].to("cpu", torch.float32)
        if theirs.shape != self.sketch.shape:
            raise self._refusal("has embeddings of another width")
        similarity = torch.cosine_similarity(theirs - theirs.mean(0), self.sketch - self.sketch.mean(0)).median()
        if similarity < _LEAST_SIMILARITY:
            raise self._refusal(f"has unrelated embeddings (cosine {similarity:.2f})")

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"The hypernetwork in {self.folder} serves {self.config['source']} and its fine-tunes, but this model "
            f"{reason}; train one for it with `tokengraft hypernetwork`."
        )


def save_hypernetwork(composer: Composer, source: Vocabulary, rows: Rows, about: Json, out: Path) -> None:
    """The source's name and the word counts are the caller's to add."""
    tokens = int(np.setdiff1d(np.arange(min(len(source), len(rows))), list(source.added))[-1]) + 1
    tensors = composer.state_dict() | {"sketch": rows.input[_sketched(tokens)].float()}
    save_file({name: part.cpu().contiguous() for name, part in tensors.items()}, out / WEIGHTS)
    write_json(out / CONFIG, {"format": FORMAT, "tokens": tokens, "tokens_sha256": _digest(source, tokens)} | about)


def _sketched(tokens: int) -> Tensor:
    return torch.linspace(0, tokens - 1, _SKETCHED_ROWS).long()


def _digest(vocabulary: Vocabulary, tokens: int) -> str:
    """Of the ordinary tokens. A fine-tune may rename markers, and add some."""
    ordinary = (b"" if i in vocabulary.added else token for i, token in enumerate(vocabulary.tokens[:tokens]))
    return hashlib.sha256(b"\xff\0".join(ordinary)).hexdigest()
