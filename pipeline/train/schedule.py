"""How a token budget becomes steps, phases and learning rates."""

import math
from dataclasses import dataclass

from tokengraft.pipeline.config.stages import TrainSettings


@dataclass(frozen=True)
class Schedule:
    settings: TrainSettings
    length: int
    """Tokens in a window."""

    @property
    def windows(self) -> int:
        """Rounded down, so that the budget is never overspent."""
        return max(1, self.settings.tokens // self.length)

    @property
    def windows_per_step(self) -> int:
        return self.settings.batch_size * self.settings.accumulation

    @property
    def steps(self) -> int:
        return math.ceil(self.windows / self.windows_per_step)

    @property
    def body_start(self) -> int:
        return int(self.steps * self.settings.body_start)

    def batches(self, step: int) -> list[range]:
        """The numbers of the windows in each batch that this step accumulates."""
        end, size = min(self.windows, (step + 1) * self.windows_per_step), self.settings.batch_size
        return [range(first, min(first + size, end)) for first in range(step * self.windows_per_step, end, size)]

    def rate_factor(self, step: int, body: bool) -> float:
        """The body has its own warm-up and decay, from the step where it joins."""
        start = self.body_start if body else 0
        done, total = step - start, self.steps - start
        if done < 0:
            return 0.0
        decay = {"linear": 1 - done / total, "cosine": (1 + math.cos(math.pi * done / total)) / 2, "constant": 1.0}
        return min(1.0, (done + 1) / (1 + self.settings.warmup * total)) * decay[self.settings.decay]
