"""What people do without tokengraft: cross-entropy and AdamW on the embeddings and the LM head, in a plain loop."""

import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from runner import digest, read_documents
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.files import read_json, replacing, write_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary

_WINDOWS, _LENGTH = 2, 128
# AdamW pushes down every token that a small batch lacks, so at the new tokens' rate the old ones would be ruined.
_OLD_TOKENS_RATE = 0.1
_CHECKPOINT_SECONDS = 180
_COST = "cost.json"


@dataclass(frozen=True)
class OrdinaryTraining:
    """One run at a constant rate, which a larger budget continues."""

    source: Path
    extended: Path
    """A model whose tokenizer cuts the windows, and counts the budget."""
    corpus: Path
    start_token: int
    precision: str
    rate: float
    trains_source: bool
    """Then the source reads the same windows, in its own tokens."""

    def until(self, tokens: int, stops: Sequence[int], outputs: Path) -> tuple[Path, float]:
        """The model's folder, and the CPU seconds up to it. A model is also saved at each of `stops` on the way."""
        folder = outputs / digest(*astuple(self), _WINDOWS, _LENGTH, _OLD_TOKENS_RATE)
        if not (folder / str(tokens)).exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._train(folder, tokens, {tokens, *stops})
        return folder / str(tokens), read_json(folder / str(tokens) / _COST)["cpu_seconds"]

    def _train(self, folder: Path, tokens: int, stops: set[int]) -> None:
        began, checkpoint = time.process_time(), folder / "checkpoint.pt"
        start = self.source if self.trains_source else self.extended
        model = load_model(start, Runtime.choose("auto", "fp32"), spread=False)
        # One, if they are tied.
        tables = list(dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]))
        rate = _OLD_TOKENS_RATE * self.rate
        optimizer = torch.optim.AdamW([table.requires_grad_() for table in tables], rate, weight_decay=0, fused=True)
        source, target = load_vocabulary(self.source), load_vocabulary(self.extended)
        unmerge, stream = Retokenizer(source, target), target.stream(read_documents(self.corpus))
        windows = np.random.default_rng(0).permutation(stream[: len(stream) // _LENGTH * _LENGTH].reshape(-1, _LENGTH))
        done, seconds = 0, time.process_time() - began
        if checkpoint.exists():
            done, seconds = _resume(checkpoint, tables, optimizer)
        if done >= tokens:
            raise SystemExit(f"{folder} is past {tokens:,} tokens, and lacks that model; delete it and run again.")
        saved_at = seconds
        while done < tokens:
            began = time.process_time()
            batch = windows[(done // _LENGTH + np.arange(_WINDOWS)) % len(windows)]
            self._backward(model, [unmerge(ids).ids if self.trains_source else ids for ids in batch])
            _step(optimizer, tables, len(source))
            done, seconds = done + batch.size, seconds + time.process_time() - began
            if done in stops and not (folder / str(done)).exists():
                model.save_pretrained(draft := folder / "draft")
                save_vocabulary(source if self.trains_source else target, draft)
                write_json(draft / _COST, {"cpu_seconds": seconds})
                draft.rename(folder / str(done))
            if done in stops or seconds > saved_at + _CHECKPOINT_SECONDS:
                with replacing(checkpoint) as draft, draft.open("wb") as file:
                    torch.save((done, seconds, tables, optimizer.state_dict()), file)
                saved_at = seconds

    def _backward(self, model: PreTrainedModel, windows: list[np.ndarray]) -> None:
        rows = [torch.tensor([self.start_token, *ids.tolist()], device=model.device) for ids in windows]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        with Runtime.choose("auto", self.precision).autocast():
            loss = model(labels.clamp(min=0), labels=labels, use_cache=False).loss
        loss.backward()


@torch.no_grad()
def _step(optimizer: torch.optim.Optimizer, tables: list[Tensor], old_tokens: int) -> None:
    """The optimizer has the old tokens' rate, so the new tokens' step is lengthened."""
    torch.nn.utils.clip_grad_norm_(tables, 1.0)
    before = [table[old_tokens:].clone() for table in tables]
    optimizer.step()
    optimizer.zero_grad()
    for table, rows in zip(tables, before, strict=True):
        table[old_tokens:] = rows.lerp(table[old_tokens:], 1 / _OLD_TOKENS_RATE)


@torch.no_grad()
def _resume(checkpoint: Path, tables: list[Tensor], optimizer: torch.optim.Optimizer) -> tuple[int, float]:
    done, seconds, weights, state = torch.load(checkpoint)
    for table, stored in zip(tables, weights, strict=True):
        table.copy_(stored)
    optimizer.load_state_dict(state)
    return done, seconds
