"""A model's embeddings and LM head, and which of their rows pretraining never shaped."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import bias_names, input_tables
from tokengraft.pipeline.hub.model_config import is_served_tied
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

BLOCK_ROWS = 128
"""Few enough that a block's fp32 copy stays in the processor's cache."""
_VANISHED_NORM = 0.05
"""As a share of the median norm. Weight decay takes an embedding that gets no gradient towards zero."""
_SAME_DIRECTION = 0.9
_FEWEST_UNUSED = 4
_MOST_OUTLIERS = 0.1


@dataclass(frozen=True)
class Embeddings:
    """One row per token, on the CPU, and in fp32 unless they are a checkpoint's `stored_rows`.

    A tied model's LM head is the same object as its input, and so is that of a model that has none.
    """

    input: Tensor
    head: Tensor
    bias: Tensor | None = None
    can_untie: bool = True
    """Of a source: whether the engines that serve its architecture would read an LM head of its own."""

    def __len__(self) -> int:
        return len(self.input)

    @property
    def tied(self) -> bool:
        return self.head is self.input

    def map(self, change: Callable[[Tensor], Tensor]) -> "Embeddings":
        """The same change to each tensor; a tied LM head stays tied."""
        table = change(self.input)
        return Embeddings(
            table, table if self.tied else change(self.head), None if self.bias is None else change(self.bias)
        )

    def tensors(self) -> list[Tensor]:
        return [self.input, *([] if self.tied else [self.head]), *([] if self.bias is None else [self.bias])]

    def padded(self, size: int) -> "Embeddings":
        """With rows that no token uses. The LM head's mean row scores the mean logit, far below any likely token's."""
        if size == len(self):
            return self
        padded = self.map(lambda part: torch.cat([part, part.mean(0).expand(size - len(self), *part.shape[1:])]))
        if padded.bias is not None:
            padded.bias[len(self) :] = -1e4
        return padded

    def fitted_to(self, tokens: int) -> "Embeddings":
        """One row per token: without padding, and with the mean for tokens beyond the matrix."""
        return self.map(lambda part: part[:tokens]) if tokens <= len(self) else self.padded(tokens)

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Embeddings":
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
        bias = attrgetter(names[0])(model).flatten() if (names := bias_names(model)) else None
        own = cls(table, table if head is None else head.weight, bias)
        copied = own.map(lambda part: part.detach().to("cpu", torch.float32, copy=True))
        return replace(copied, can_untie=not is_served_tied(model.config.to_dict()))


def install_rows(model: PreTrainedModel, embeddings: Embeddings) -> None:
    """Put them into the model's own modules, which may scale them, in each module's dtype and place."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()

    def parameter(values: Tensor, like: Tensor) -> torch.nn.Parameter:
        return torch.nn.Parameter(values.to(like, copy=True), like.requires_grad)

    table, names = parameter(embeddings.input, embedding.weight), bias_names(model)
    for module in input_tables(model).values():
        module.weight, module.num_embeddings, module.padding_idx = table, len(embeddings), None
    model.config.get_text_config().vocab_size = len(embeddings)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and "vocab_size" in vars(module):
            module.vocab_size = len(embeddings)
    if head is None:
        return
    head.weight = table if embeddings.tied else parameter(embeddings.head, head.weight)
    head.out_features = len(embeddings)
    if embeddings.bias is not None and head.bias is None:
        model.final_logits_bias = embeddings.bias[None].to(model.final_logits_bias)
    elif embeddings.bias is not None:
        bias = parameter(embeddings.bias, head.bias)
        for name in names:
            # Untied, a masked LM saves and loads its bias under each of its two names.
            owner = model.get_submodule(name.rpartition(".")[0])
            owner.bias = bias if embeddings.tied else parameter(embeddings.bias, bias)
    if not model.config.is_encoder_decoder:  # see declared_tie
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = embeddings.tied
        if not embeddings.tied:
            model.all_tied_weights_keys = {}


def weighted_rows(weights: Alignment, source: Tensor) -> Tensor:
    """`weights @ source` in fp32, converting only the source rows that each block of targets uses."""
    table = source.reshape(len(source), -1)
    # numpy asks for huge pages, which are much quicker to fill.
    rows = torch.from_numpy(np.empty((weights.shape[0], table.shape[1]), np.float32))
    for start in range(0, len(rows), BLOCK_ROWS):
        offsets = weights.offsets[start : start + BLOCK_ROWS + 1]
        entries = slice(offsets[0], offsets[-1])
        used, places = np.unique(weights.sources[entries], return_inverse=True)
        rows[start : start + BLOCK_ROWS] = torch.nn.functional.embedding_bag(
            torch.from_numpy(places),
            table.index_select(0, torch.from_numpy(used)).float(),
            torch.from_numpy(offsets[:-1] - offsets[0]),
            mode="sum",
            per_sample_weights=torch.tensor(weights.values[entries], dtype=torch.float32),
        )
    return rows.reshape(len(rows), *source.shape[1:])


def under_trained(vocabulary: Vocabulary, embeddings: Embeddings) -> np.ndarray:
    """True for each token with no embedding, a vanished or non-finite one, or an LM head row like an unused token's.

    These are the indicators of Land and Bartolo's "Fishing for Magikarp".
    """
    count = min(len(vocabulary), len(embeddings))
    blocks = embeddings.input.detach()[:count].split(BLOCK_ROWS)
    norms = torch.cat([block.float().norm(dim=1) for block in blocks]).cpu()
    flags = np.ones(len(vocabulary), bool)
    flags[:count] = (~norms.isfinite() | (norms <= _VANISHED_NORM * norms.nanmedian())).numpy()
    flags[:count] |= _like_unused(embeddings.head.detach(), count, _unused_ids(vocabulary, len(embeddings)))
    return flags


def _unused_ids(vocabulary: Vocabulary, size: int) -> list[int]:
    """Rows that no text can have trained; failing those, the reserved special tokens, which mostly are the same."""
    ids = [vocabulary.index.get(bytes([byte]), size) for byte in NEVER_IN_UTF8]
    ids = [i for i in ids if i < size]
    if len(ids) < _FEWEST_UNUSED and not vocabulary.translator_class:  # whose special tokens are its language codes
        ids += [i for i in np.flatnonzero(vocabulary.special[:size]).tolist() if i not in vocabulary.roles.values()]
    return ids


def _like_unused(head: Tensor, count: int, unused: list[int]) -> np.ndarray:
    """LM head rows of tokens that never occur all get the same gradient, so they end up pointing the same way."""
    nothing = np.zeros(count, bool)
    if len(unused) < _FEWEST_UNUSED:
        return nothing
    blocks = head[:count].split(BLOCK_ROWS)
    centre = torch.stack([block.float().nan_to_num(0, 0, 0).sum(0) for block in blocks]).sum(0) / count
    direction = (head[unused].float() - centre).nanmedian(0).values
    cosines = torch.cat([torch.cosine_similarity(block.float() - centre, direction[None]) for block in blocks])
    alike = (cosines > _SAME_DIRECTION).cpu().numpy()
    unused_agree = alike[unused].mean() > 0.5
    return alike if unused_agree and alike.mean() <= _MOST_OUTLIERS else nothing
