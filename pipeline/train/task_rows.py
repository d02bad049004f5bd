"""What training adds to a task model's rows: a map that all tokens share, and a residual for each row."""

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import TokenizerPair, compute_signal
from tokengraft.pipeline.checkpoint.architecture import input_tables
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, weighted_rows
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.model.loading import scale_of
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.train.features import Features, standardized, trained_ids
from tokengraft.pipeline.train.row_changes import Change, spread_of
from tokengraft.pipeline.train.spec import TrainingSpec

# Multiples of train.learning_rate, and of the spread of the rows.
_RATES = {"gains": 10.0, "diagonal": 2.5, "map": 4.0, "residual": 60.0}
_HEAD_RATE = 0.25
_LEAST_SHARE = 0.02
_ROWS_PER_BLOCK = 4096


class TaskRows(nn.Module):
    """Only an encoder-decoder has a head, which is either the input's table or has changes of its own."""

    shares: Tensor

    def __init__(
        self, spec: TrainingSpec, pairing: TokenizerPair, start: Embeddings, new_shares: np.ndarray, dtype: torch.dtype
    ) -> None:
        """A row that is mostly used as it was is right already, so it moves by its share of new uses."""
        super().__init__()
        self.register_buffer("shares", torch.tensor(new_shares[:, None] + _LEAST_SHARE).float(), persistent=False)
        source, pieces = read_layout(spec.source).stored_rows(), compute_signal("pieces", pairing).links["pieces"]
        ids = trained_ids(spec, pairing, pieces, start)[0]
        pieces = pieces.keep(pieces.sources < len(source))
        is_new = torch.from_numpy(pairing.shared[ids] < 0)[:, None]
        places, is_last = pieces.positions, pieces.positions == pieces.counts[pieces.targets] - 1

        def change(table: Tensor) -> Change:
            mixes = (
                pieces.with_values(weights).of_rows(ids).normalized() for weights in (places == 0, is_last, places >= 0)
            )
            rows = [standardized(weighted_rows(mix, table)) * is_new for mix in mixes] if is_new.any() else []
            return Change(Features(ids, rows, []), len(start), table.shape[1], dtype)

        sides = {"input": source.input} | ({} if start.tied else {"head": source.head})
        self.sides = nn.ModuleDict({name: change(table) for name, table in sides.items()})
        self.spreads = {name: spread_of(table) for name, table in sides.items()}

    def attach(self, model: PreTrainedModel) -> None:
        for table in set(input_tables(model).values()):
            table.register_forward_hook(partial(self._read, scale_of(table)))
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_hook(self._write)

    def _side(self, name: str) -> Change:
        return cast(Change, self.sides[name if name in self.sides else "input"])

    def _change(self, name: str, ids: Tensor) -> Tensor:
        side = self._side(name)
        is_trained = side.slots[ids] < len(side.ids)
        slots = side.slots[ids] * is_trained
        with torch.autocast(ids.device.type, enabled=False):
            return (
                side.mapped(slots)
                + torch.embedding(side.residual, slots) * self.shares[ids.clamp(max=len(self.shares) - 1)]
            ) * is_trained[..., None]

    def _read(self, scale: float, table: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return (output + scale * self._change("input", inputs[0])).to(output.dtype)

    def _write(self, head: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        """The map is applied to the states, which are far fewer than the rows while a reply is written."""
        side, states = self._side("head"), inputs[0].float().flatten(0, -2)
        shares = self.shares[side.ids.clamp(max=len(self.shares) - 1), 0]
        added = side.mapped_logits(states) + states @ side.residual.T * shares
        return logits.index_add(-1, side.ids, added.view(*logits.shape[:-1], -1).to(logits.dtype))

    def parameter_groups(self, rate: float) -> list[Json]:
        return [
            {
                "params": [part],
                "peak": rate * _RATES[name] * self.spreads[side] * (_HEAD_RATE if side == "head" else 1),
                "body": False,
            }
            for side, change in self.sides.items()
            for name, part in change.named_parameters()
        ]

    @torch.no_grad()
    def fold_into(self, rows: Embeddings) -> None:
        for name in self.sides:
            table = getattr(rows, name)
            for ids in self._side(name).ids.split(_ROWS_PER_BLOCK):
                table[ids.cpu()] = (table[ids.cpu()] + self._change(name, ids).cpu()).to(table.dtype)
