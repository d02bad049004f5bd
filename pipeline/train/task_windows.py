"""What a task model is trained on: the inputs that the new tokenizer cuts in another way than the source's."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.model.adapters.task import Input
from tokengraft.pipeline.train.schedule import Schedule

# The corpus is searched for this many times the budget.
_CHOICE = 32
_BYTES_PER_TOKEN = 4


class TaskWindows:
    """A window is about `length` tokens of inputs. It is a function of the seed and its number."""

    def __init__(self, inputs: Sequence[Input], pairing: TokenizerPair, schedule: Schedule, seed: int) -> None:
        budget, draw = schedule.windows * schedule.length, np.random.default_rng(seed)
        order = draw.permutation(len(inputs))
        enough = np.searchsorted(np.cumsum([inputs[i].size for i in order]), _CHOICE * _BYTES_PER_TOKEN * budget)
        inputs = [inputs[i] for i in order[: enough + 1]]
        texts = [f"{one.text} {one.pair}" if one.pair else one.text for one in inputs]
        ours, theirs = pairing.target.encode(texts), pairing.source.encode(texts)
        lengths = np.array([len(ids) + 2 for ids in ours])
        uses = np.bincount(np.concatenate(ours), minlength=len(pairing.target))
        before = np.bincount(np.concatenate(theirs), minlength=len(pairing.source))[pairing.shared]
        self.new_shares = np.where(pairing.shared < 0, 1, (uses - before).clip(min=0) / (uses + 1))
        """Of each token's uses, those that the source would not have made."""
        dropped = ~np.isin(np.arange(len(pairing.source)), pairing.shared)
        interest = (_novelty(ours, pairing.shared < 0) + _novelty(theirs, dropped)) / lengths
        # Drawn without replacement, with chances that go by their interest.
        chosen = np.argsort(draw.exponential(size=len(inputs)) / (interest + 1e-12))
        chosen = chosen[
            : min(np.searchsorted(lengths[chosen].cumsum(), budget) + 1, np.count_nonzero(interest) or len(inputs))
        ]
        # A batch holds inputs of one length, so that little of it is padding.
        chosen = chosen[np.argsort(lengths[chosen], kind="stable")]
        numbers = (lengths[chosen].cumsum() - lengths[chosen]) // schedule.length
        windows = np.split(chosen, np.flatnonzero(np.diff(numbers)) + 1)
        size = schedule.settings.batch_size
        whole = np.arange(max(1, len(windows) // size) * size).reshape(-1, size) % len(windows)
        self.windows = [[inputs[i] for i in windows[number]] for number in draw.permutation(whole).ravel()]

    def training(self, numbers: range) -> list[Input]:
        return [one for number in numbers for one in self.windows[number % len(self.windows)]]


def _novelty(documents: list[np.ndarray], is_changed: np.ndarray) -> np.ndarray:
    """A rare token counts for more, so that a small budget meets many."""
    ids = np.concatenate(documents)
    worth = is_changed / np.bincount(ids, minlength=len(is_changed)).clip(min=1) ** 0.25
    return np.bincount(np.repeat(np.arange(len(documents)), list(map(len, documents))), worth[ids], len(documents))
