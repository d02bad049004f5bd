"""What training a hypernetwork for any kind of model has in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.experimental.hypernetwork import Hypernetwork
from tokengraft.pipeline.experimental.stored_hypernetwork import save_hypernetwork
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.model.lm_head import LogitRule
from tokengraft.pipeline.model.loading import scale_of, use_fast_matmul
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.train.checkpoints import History
from tokengraft.pipeline.train.trainer import Trainer

# Multiples of train.learning_rate.
_RATES = {
    "memory": 20.0,
    "correction": 20.0,
    "gates": 5.0,
    "hinted_gates": 10.0,
    "diagonal": 3.0,
    "weight": 1.0,
    "bias": 1.0,
}


class Composed(nn.Module):
    """A frozen model, and the composer whose rows it reads."""

    def __init__(self, model: PreTrainedModel, composer: Hypernetwork) -> None:
        super().__init__()
        self.model, self.changes = model, composer.to(model.device)
        self.embedding_scale = scale_of(model.get_input_embeddings())
        use_fast_matmul(composer)

    @contextmanager
    def reading(self, rows: Tensor) -> Iterator[None]:
        """The model gets these rows, whatever ids it is given."""
        embedding = self.model.get_input_embeddings()
        with embedding.register_forward_hook(lambda *call: (self.embedding_scale * rows).to(call[2].dtype)):
            yield


class HypernetworkTrainer(Trainer):
    def _groups(self) -> list[Json]:
        rate = self.settings.learning_rate
        return [
            {"params": [part], "peak": rate * _RATES[name.rpartition(".")[2]], "body": False}
            for name, part in self.student.changes.named_parameters()
        ]

    def write(self, history: History) -> None:
        if not self.ranks.is_first:
            return
        spec = self.spec
        about = {
            "kind": folder_kind(spec.source),
            "logit_scale": LogitRule.of(self.model).scale,
            "trained_tokens": self.schedule.windows * self.schedule.length,
            "validation": history.validation,
        }
        save_hypernetwork(self.student.changes, self.pairing.source, self.start, about, spec.out)
