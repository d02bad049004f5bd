"""A trained hypernetwork: its folder, its card, and its use as an initializer."""

import hashlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.config.hypernetwork import CONFIG, FORMAT, WEIGHTS, WORDS, read_config
from tokengraft.pipeline.corpus.folder import FEWEST_HOLDERS
from tokengraft.pipeline.experimental.hypernetwork import Composing, Hypernetwork
from tokengraft.pipeline.experimental.tokenizations import WordCounts
from tokengraft.pipeline.export.card import CardFacts, card_frame
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS
from tokengraft.pipeline.init.fitted.evidence import respelled
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.model.loading import use_fast_matmul
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.train.spec import plain_score
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_SKETCHED_ROWS = 64
# Fine-tuning leaves rows pointing as they did; separate pretraining runs share no directions.
_LEAST_SIMILARITY = 0.5

_ROWS_PER_BLOCK = 2048
_MOSTLY = 0.8

_USE = """```sh
tokengraft run --model MODEL --set tokenizer.mode=adopt --set tokenizer.from=TOKENIZER \\
    --set init.method=hypernetwork --set init.hypernetwork=THIS_FOLDER --set train.tokens=0
```

```python
from tokengraft.pipeline import DynamicTokenizer

batch = DynamicTokenizer.load("THIS_FOLDER")(texts, saving=0.2)
```"""


@dataclass(frozen=True)
class StoredHypernetwork:
    folder: Path
    config: Json
    network: Hypernetwork
    sketch: Tensor
    """A few of the source's rows, to know it by."""

    @classmethod
    def load(cls, folder: Path) -> "StoredHypernetwork":
        config = read_config(folder)
        try:
            tensors = load_file(folder / WEIGHTS)
            sketch = tensors.pop("sketch")
            network = Hypernetwork({name: part for name, part in tensors.items() if "." not in name})
            network.load_state_dict(tensors)
        except (SafetensorError, OSError, KeyError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{folder / WEIGHTS} is damaged ({first_line(error)}); copy it again, or train the hypernetwork again."
            ) from error
        use_fast_matmul(network)
        return cls(folder, config, network.requires_grad_(False), sketch)

    def word_counts(self) -> WordCounts:
        if (found := read_json(self.folder / WORDS)).keys() != {"words", "counts"}:
            raise InputError(f"{self.folder / WORDS} is missing or was edited; copy the hypernetwork again.")
        return WordCounts(**found)

    def check_tokens(self, vocabulary: Vocabulary) -> None:
        if _digest(vocabulary, self.config["tokens"]) != self.config["tokens_sha256"]:
            raise self._refusal("has another tokenizer")

    def check_head(self, stays_tied: bool) -> None:
        """For a language model that is to write the new tokens."""
        if not self.network.has_head:
            raise self._refusal("has an LM head, for which that one gives no rows")
        if stays_tied:
            raise InputError(
                "A hypernetwork gives the LM head its own rows, but this model is to stay tied; use init.method fitted."
            )

    def check_embeddings(self, table: Tensor) -> None:
        """`table` is the input embedding of a model that has passed `check_tokens`."""
        own = table[_sketched(self.config["tokens"])].to("cpu", torch.float32)
        if own.shape != self.sketch.shape:
            raise self._refusal("has embeddings of another width")
        similarity = torch.cosine_similarity(own - own.mean(0), self.sketch - self.sketch.mean(0)).median()
        if similarity < _LEAST_SIMILARITY:
            raise self._refusal(f"has unrelated embeddings (cosine {similarity:.2f})")

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"The hypernetwork in {self.folder} serves {self.config['source']} and its fine-tunes, but this model "
            f"{reason}; train one for it with `tokengraft hypernetwork`."
        )


def save_hypernetwork(network: Hypernetwork, source: Vocabulary, rows: Embeddings, about: Json, out: Path) -> None:
    """The source's name and the word counts are the caller's to add."""
    tokens = int(np.setdiff1d(np.arange(min(len(source), len(rows))), list(source.added))[-1]) + 1
    tensors = network.state_dict() | {"sketch": rows.input[_sketched(tokens)].float()}
    save_file({name: part.cpu().contiguous() for name, part in tensors.items()}, out / WEIGHTS)
    write_json(out / CONFIG, {"format": FORMAT, "tokens": tokens, "tokens_sha256": _digest(source, tokens)} | about)


def _sketched(tokens: int) -> Tensor:
    return torch.linspace(0, tokens - 1, _SKETCHED_ROWS).long()


def _digest(vocabulary: Vocabulary, tokens: int) -> str:
    """Of the ordinary tokens. A fine-tune may rename markers, and add some."""
    ordinary = (b"" if i in vocabulary.added else token for i, token in enumerate(vocabulary.tokens[:tokens]))
    return hashlib.sha256(b"\xff\0".join(ordinary)).hexdigest()


@torch.no_grad()
def initialize(graft: Graft) -> Initialized:
    stored, source = StoredHypernetwork.load(Path(str(graft.settings.init.hypernetwork))), graft.stored_rows
    stored.check_tokens(graft.source)
    stored.check_embeddings(source.input)
    if graft.copied.all() and (graft.extends or graft.settings.tokenizer.mode == "prune"):
        return graft.mix(graft.links["pieces"])
    network, has_head = (
        stored.network.to(graft.runtime.device),
        not (graft.as_task or graft.settings.tokenizer.read_only),
    )
    if has_head:
        stored.check_head(graft.stays_tied)
    graft = respelled(graft, shared_too=has_head and not graft.extends)
    words = stored.word_counts()
    counts = (words.of_tokens(one) if has_head else np.zeros(len(one)) for one in (graft.target, graft.source))
    pieces = graft.links["pieces"]
    composing = Composing.of(graft, pieces.keep(pieces.sources < len(source)), ~graft.copied, *counts)
    if has_head and (unseen := (composing.counts[composing.is_new] == 0).mean()) > _MOSTLY:
        log.warning(
            "The hypernetwork's corpus lacks %.0f%% of the new tokens, so their embeddings may be worse than retok's; "
            "use init.method fitted, or train it on this language.",
            100 * unseen,
        )
    if graft.extends and graft.settings.train.rows == "new":
        composing = replace(composing, is_free=composing.is_new)
    result = graft.mix(pieces, pieces if has_head else None)
    rows, new, free = result.rows, np.flatnonzero(composing.is_new), np.flatnonzero(composing.is_free & has_head)
    for ids in track(_blocks(new), "composing embeddings"):
        rows.input[ids] = composing.embeddings_of(network, source, ids).cpu()
    for ids in track(_blocks(free), "composing the LM head"):
        head, bias = composing.lm_head_rows(network, source, ids, stored.config["logit_scale"])
        rows.head[ids] = head.cpu()
        if rows.bias is not None and bias is not None:
            rows.bias[ids] = bias.cpu()
    return result


def _blocks(ids: np.ndarray) -> list[np.ndarray]:
    return [ids[first : first + _ROWS_PER_BLOCK] for first in range(0, len(ids), _ROWS_PER_BLOCK)]


def write_hypernetwork_card(config: Json, facts: CardFacts, out: Path) -> None:
    header, origin, terms = card_frame(facts, {"library_name": "tokengraft"}, out)
    scores = list(map(plain_score, config["validation"]))
    if config["kind"] in LANGUAGE_MODELS:
        measure = "bits per byte under a tokenizer that training never used"
        words = f" `{WORDS}` lists the words and phrases that {FEWEST_HOLDERS} or more of the corpus's documents hold."
    else:
        measure, words = "the divergence from the source's outputs with pairs merged", ""
    sections = [
        header,
        f"# A hypernetwork for {facts.short_name}",
        f"It gives the embeddings of any token for {origin} and its fine-tunes.{words}",
        f"## Use\n\n{_USE}",
        f"## Training\n\nWith tokengraft, on {config['trained_tokens']:,} tokens. On validation text, {measure} went "
        f"from {scores[0]:.3f} to {min(scores):.3f}.",
        f"## Licence\n\n{terms}",
    ]
    (out / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8")
