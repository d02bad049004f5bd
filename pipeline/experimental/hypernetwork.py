"""A hypernetwork: from a token's pieces to its embedding and its row of the LM head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tokengraft.pipeline.align.signal import TokenizerPair, new_or_piece
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.data.bigrams import context_vectors
from tokengraft.pipeline.model.lm_head import constant_direction, covariance_power
from tokengraft.pipeline.model.loading import linear
from tokengraft.pipeline.vocab.alignment import Alignment

# The first piece, the second, the last but one, the last, and the mean of all. So a long token keeps both its ends.
_INPUT_BLEND = (0.25, 0.0, 0.0, 0.4, 0.35)
_HEAD_BLEND = (-0.3, 0.0, 0.0, 0.0, 0.3)
"""Added to the first piece's row."""
_PLACES = len(_INPUT_BLEND)
_PIECE_WIDTH, _HIDDEN = 192, 512
CONTEXT_WIDTH = 256
HINTS = 5

_PRIOR_USES = 2.0
_ZIPF_SHIFT = 100

_MOST_PIECES = 16384
_OUTLIER = 2.0


@dataclass(frozen=True)
class Pieces:
    """Some tokens' pieces, in terms of the distinct source tokens among them."""

    used: Tensor
    places: Tensor
    """(Tokens × places) × `used`: a sparse matrix."""
    counts: Tensor

    @classmethod
    def of(cls, links: Alignment, device: torch.device) -> "Pieces":
        used, columns = np.unique(links.sources, return_inverse=True)
        at, counts = links.positions, links.counts[links.targets]
        weights = np.stack([at == 0, at == 1, at == counts - 2, at == counts - 1, 1 / counts], 1)
        entry, place = np.nonzero(weights)
        places = torch.sparse_coo_tensor(
            torch.from_numpy(np.stack([links.targets[entry] * _PLACES + place, columns[entry]])),
            torch.from_numpy(weights[entry, place]).float(),
            (len(links.counts) * _PLACES, len(used)),
            check_invariants=False,
        )
        return cls(torch.from_numpy(used), places.coalesce().to(device), torch.from_numpy(links.counts).to(device))

    def placed(self, values: Tensor) -> Tensor:
        """Tokens × places × width, from a row for each of `used`. An empty place has zeros."""
        return torch.sparse.mm(self.places, values).view(len(self.counts), _PLACES, values.shape[1])


class Tower(nn.Module):
    """One side's network. Everything that it adds starts at zero."""

    def __init__(self, known: int, width: int, pieces: int, hints: int) -> None:
        super().__init__()
        self.read = nn.Linear(known, _PIECE_WIDTH)
        self.memory = nn.Parameter(torch.zeros(pieces, _PIECE_WIDTH))
        self.mix = nn.Linear(_PLACES * _PIECE_WIDTH, _HIDDEN)
        self.hinted = nn.Linear(hints, _HIDDEN)
        self.block = nn.Linear(_HIDDEN, _HIDDEN)
        self.correction = nn.Parameter(torch.zeros(width, _HIDDEN))
        # A weight for each place's row, and a logit bias. The hints reach them directly, which learns soonest.
        self.gates = nn.Parameter(torch.zeros(_PLACES + 1, _HIDDEN))
        self.hinted_gates = nn.Parameter(torch.zeros(_PLACES + 1, hints))
        self.diagonal = nn.Parameter(torch.zeros(_PLACES, width))

    def forward(
        self, pieces: Pieces, known: Tensor, slots: Tensor, hints: Tensor, rows: Tensor, blend: tuple[float, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The blend of `rows`, the correction and the logit bias. `known`, `slots` and `rows` are by piece."""
        read = self.read(known) + torch.embedding(self.memory, slots) * (slots > 0)[:, None]
        mixed = self.mix(pieces.placed(read).flatten(1)) + self.hinted(hints)
        state = functional.layer_norm(mixed + self.block(functional.gelu(mixed)), (_HIDDEN,)) / _HIDDEN**0.5
        gates = state @ self.gates.T + hints @ self.hinted_gates.T
        weights = (gates[:, :-1] + gates.new_tensor(blend))[..., None] + self.diagonal
        return (pieces.placed(rows) * weights).sum(1), linear(state, self.correction), gates[:, -1]


class Hypernetwork(nn.Module):
    """It holds no row of the source's, so it serves the source's fine-tunes too."""

    slots: Tensor
    """Each source token's place in the towers' memories; 0 for one that the corpus never had."""
    contexts: Tensor
    """By slot: what follows the piece in the corpus, and what precedes it."""
    input_centre: Tensor
    input_spread: Tensor
    head_centre: Tensor
    widest_swing: Tensor
    mean: Tensor
    """This and the rest describe the last hidden states, scaled as the model scales its logits."""
    constant: Tensor
    colouring: Tensor
    whitener: Tensor

    def __init__(self, statistics: dict[str, Tensor]) -> None:
        """Without the head's statistics it gives only input rows."""
        super().__init__()
        for name, values in statistics.items():
            self.register_buffer(name, values)
        self.has_head = "mean" in statistics
        widths = len(self.input_centre), len(self.mean) if self.has_head else 0
        known, pieces = sum(widths) + CONTEXT_WIDTH, len(self.contexts)
        self.input = Tower(widths[0] + CONTEXT_WIDTH, widths[0], pieces, 2)
        self.head = Tower(known, widths[1], pieces, HINTS + 4) if self.has_head else nn.Identity()

    def _of(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids.to(table.device)].to(self.slots.device, torch.float32)

    def _known(self, pieces: Pieces, *rows: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.slots[pieces.used.clamp(max=len(self.slots) - 1).to(self.slots.device)]
        units = [functional.normalize(part, dim=1) * part.shape[1] ** 0.5 for part in rows]
        return torch.cat([*units, self.contexts[slots].float() * (CONTEXT_WIDTH / 2) ** 0.5], 1), slots

    def embeddings_of(self, links: Alignment, table: Tensor) -> Tensor:
        """For tokens that the source lacks. `table` is its embedding."""
        pieces = Pieces.of(links, self.slots.device)
        rows = self._of(table, pieces.used) - self.input_centre
        hints = torch.stack([torch.ones_like(pieces.counts), pieces.counts.clamp(min=1).log() - 1], 1)
        blend, correction, _ = self.input(pieces, *self._known(pieces, rows), hints, rows, _INPUT_BLEND)
        return self.input_centre + blend + self.input_spread * correction

    def lm_head_rows(
        self, links: Alignment, source: Embeddings, hints: Tensor, is_free: Tensor, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        """Rows and biases. A token that is not free keeps its first piece's, and every token must have one.

        The first of a token's `hints` is the log of the share of its first piece's uses that fall to it.
        """
        pieces = Pieces.of(links, self.slots.device)
        head, table = (self._of(part, pieces.used) for part in (source.head, source.input))
        bias = None if source.bias is None else pieces.placed(self._of(source.bias, pieces.used)[:, None])[:, 0, 0]
        whitened = linear(head - self.head_centre, self.colouring)
        swings = whitened.norm(dim=1, keepdim=True)
        # Some rows swing their logits by hundreds, and nothing may be borrowed from them at that size.
        whitened = whitened * (self.widest_swing / swings.clamp(min=self.widest_swing))
        own = head[pieces.used.numpy().searchsorted(links.sources[links.offsets[:-1]])]
        mean_logit = (own - self.head_centre) @ self.mean + (0 if bias is None else bias * scale)
        about = [torch.ones_like(mean_logit), pieces.counts.log(), mean_logit.clamp(-15, 15) / 4]
        about.append((pieces.placed(swings)[:, 0, 0] / self.widest_swing).clamp(0.05, 2).log() + 1)
        known = self._known(pieces, table - self.input_centre, whitened)
        every_hint = torch.cat([hints / 2, torch.stack(about, 1)], 1)
        blend, correction, shift = self.head(pieces, *known, every_hint, whitened, _HEAD_BLEND)
        change = linear(blend + correction / len(self.mean) ** 0.5, self.whitener) * is_free[:, None]
        # A change to a row leaves its logit at the mean state alone.
        shift = (hints[:, 0] + shift) * is_free - change @ self.mean
        if bias is None:
            return (own + change).addr(shift, self.constant), None
        return own + change, bias + shift / scale


@dataclass(frozen=True)
class Composing:
    """A target vocabulary as the hypernetwork sees it."""

    pieces: Alignment
    is_new: np.ndarray
    is_free: np.ndarray
    """Whose head rows change: under an extension, the new tokens' and their pieces'. Never a marker's."""
    counts: np.ndarray
    hints: np.ndarray

    @classmethod
    def of(
        cls,
        pairing: TokenizerPair,
        pieces: Alignment,
        is_new: np.ndarray,
        counts: np.ndarray,
        source_counts: np.ndarray,
    ) -> "Composing":
        """A token with no pieces is composed of the unknown token, or else of the end token."""
        source, target, bare = pairing.source, pairing.target, np.flatnonzero(pieces.counts == 0)
        stand_in = np.full(len(bare), source.roles.get("unk", source.end))
        pieces = pieces.followed_by(Alignment.from_entries(bare, stand_in, np.ones(len(bare)), pieces.shape))
        firsts = pieces.sources[pieces.offsets[:-1]]
        # Where the counts are silent, as on another language, earlier tokens are taken to be the commoner.
        zipf = 1 / (np.arange(len(target)) + _ZIPF_SHIFT)
        prior = zipf / np.bincount(firsts, zipf)[firsts]
        before = source_counts[firsts] + _PRIOR_USES
        per_million = 1e6 / (counts.sum() + 1)
        hints = [
            np.log((counts + _PRIOR_USES * prior) / before),
            np.log1p(counts * per_million) - 4,
            np.log(before * per_million) - 5,
            np.log(target.lengths.clip(min=1)),
            2.0 * is_new,
        ]
        is_free = new_or_piece(pairing, pieces) if pairing.extends else ~target.special
        return cls(pieces, is_new, is_free | is_new, counts, np.stack(hints, 1).astype(np.float32))

    def embeddings_of(self, network: Hypernetwork, source: Embeddings, ids: np.ndarray) -> Tensor:
        """A shared token keeps its own."""
        own = source.input[self.pieces.sources[self.pieces.offsets[ids]]].to(network.slots.device, torch.float32)
        new = np.flatnonzero(self.is_new[ids])
        composed = network.embeddings_of(self.pieces.of_rows(ids[new]), source.input)
        return own.index_copy(0, torch.from_numpy(new).to(own.device), composed)

    def lm_head_rows(
        self, network: Hypernetwork, source: Embeddings, ids: np.ndarray, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        hints, is_free = (torch.from_numpy(part[ids]).to(network.slots.device) for part in (self.hints, self.is_free))
        return network.lm_head_rows(self.pieces.of_rows(ids), source, hints, is_free, scale)


def source_statistics(rows: Embeddings, streams: Sequence[np.ndarray], hidden: Tensor | None) -> dict[str, Tensor]:
    """`streams` are the corpus in the source's tokens. `hidden` are a language model's last states, scaled."""
    counts = np.bincount(np.concatenate(streams), minlength=len(rows))[: len(rows)]
    common = np.argsort(-counts, kind="stable")[: np.clip(np.count_nonzero(counts > 1), 2, _MOST_PIECES)]
    slots = torch.zeros(len(rows) + 1, dtype=torch.long)
    slots[common] = 1 + torch.arange(len(common))
    contexts = torch.zeros(1 + len(common), 2, CONTEXT_WIDTH // 2, dtype=torch.float16)
    for side, vectors in enumerate(context_vectors(streams, len(rows) + 1)):
        contexts[1:, side, : vectors.shape[1]] = vectors[common]
    table = rows.input[common].float()
    statistics = {
        "slots": slots,
        "contexts": contexts.flatten(1),
        "input_centre": table.mean(0),
        "input_spread": table.std(0).mean(),
    }
    if hidden is None:
        return statistics
    head, colouring = rows.head[common].float(), covariance_power(hidden, 0.5)
    centre = head.median(0).values
    return statistics | {
        "head_centre": centre,
        "widest_swing": _OUTLIER * ((head - centre) @ colouring).norm(dim=1).quantile(0.9),
        "mean": hidden.mean(0),
        "constant": constant_direction(hidden),
        "colouring": colouring,
        "whitener": covariance_power(hidden, -0.5),
    }
