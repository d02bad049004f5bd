"""The composer: from a token's pieces to its input row and its head row. docs/hypernetwork.md explains it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.model.products import linear
from tokengraft.pipeline.vocab.links import Links

# The first piece, the second, the last but one, the last, and the mean of all. So a long token keeps both its ends.
_INPUT_BLEND = (0.25, 0.0, 0.0, 0.4, 0.35)
_HEAD_BLEND = (-0.3, 0.0, 0.0, 0.0, 0.3)
"""Added to the first piece's row."""
_PLACES = len(_INPUT_BLEND)
_PIECE_WIDTH, _HIDDEN = 192, 512
CONTEXT_WIDTH = 256
HINTS = 5


@dataclass(frozen=True)
class Pieces:
    """Some tokens' pieces, in terms of the distinct source tokens among them."""

    used: Tensor
    places: Tensor
    """(Tokens × places) × `used`: a sparse matrix."""
    counts: Tensor

    @classmethod
    def of(cls, links: Links, device: torch.device) -> "Pieces":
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
        # A weight for each place's row, and a level. The hints reach them directly, which learns soonest.
        self.gates = nn.Parameter(torch.zeros(_PLACES + 1, _HIDDEN))
        self.hinted_gates = nn.Parameter(torch.zeros(_PLACES + 1, hints))
        self.diagonal = nn.Parameter(torch.zeros(_PLACES, width))

    def forward(
        self, pieces: Pieces, known: Tensor, slots: Tensor, hints: Tensor, rows: Tensor, blend: tuple[float, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The blend of `rows`, the correction and the level. `known`, `slots` and `rows` are by piece."""
        read = self.read(known) + torch.embedding(self.memory, slots) * (slots > 0)[:, None]
        mixed = self.mix(pieces.placed(read).flatten(1)) + self.hinted(hints)
        state = functional.layer_norm(mixed + self.block(functional.gelu(mixed)), (_HIDDEN,)) / _HIDDEN**0.5
        gates = state @ self.gates.T + hints @ self.hinted_gates.T
        weights = (gates[:, :-1] + gates.new_tensor(blend))[..., None] + self.diagonal
        return (pieces.placed(rows) * weights).sum(1), linear(state, self.correction), gates[:, -1]


class Composer(nn.Module):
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

    def input_rows(self, links: Links, table: Tensor) -> Tensor:
        """For tokens that the source lacks. `table` is its embedding."""
        pieces = Pieces.of(links, self.slots.device)
        rows = self._of(table, pieces.used) - self.input_centre
        hints = torch.stack([torch.ones_like(pieces.counts), pieces.counts.clamp(min=1).log() - 1], 1)
        blend, correction, _ = self.input(pieces, *self._known(pieces, rows), hints, rows, _INPUT_BLEND)
        return self.input_centre + blend + self.input_spread * correction

    def head_rows(
        self, links: Links, source: Rows, hints: Tensor, is_free: Tensor, scale: float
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
        level = (own - self.head_centre) @ self.mean + (0 if bias is None else bias * scale)
        about = [torch.ones_like(level), pieces.counts.log(), level.clamp(-15, 15) / 4]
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
