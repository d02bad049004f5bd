"""Training a language model to predict text."""

import torch
from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.teacher.cache import TeacherCache
from tokengraft.pipeline.train.features import describe_trained_rows
from tokengraft.pipeline.train.objectives import OBJECTIVES
from tokengraft.pipeline.train.ranks import Ranks
from tokengraft.pipeline.train.row_changes import RowChanges
from tokengraft.pipeline.train.schedule import Schedule
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Student
from tokengraft.pipeline.train.trainer import Trainer
from tokengraft.pipeline.train.validation import Loss, validate, validation_tokens

_WARM_START_COST = 0.35


class LanguageTrainer(Trainer):
    student: Student

    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        super().__init__(spec, ranks)
        pairing, files = self.pairing, TokenFiles.open(spec.tokens)
        batch_size = self.settings.batch_size // ranks.count
        self.student = student = Student(self.model, pairing.target, ranks.runtime, batch_size)
        longest = student.kind.longest_window(student.model)
        if spec.teacher:
            longest = min(longest, context_limit(skeleton(spec.teacher)))
        self.windows = spec.windows(files, pairing.target, longest, pairing.added if spec.reading else 0)
        self.schedule = Schedule(self.settings, self.windows.length)
        wanted = validation_tokens(self.settings.tokens, self.start.head.shape[1])
        self.validation = self.windows.validation(wanted * student.kind.text_factor)
        self.validation_size = self.validation.size

        features = describe_trained_rows(spec, pairing, self.start, files)
        hidden, labels = student.states(self.validation)
        if not hidden.isfinite().all():
            raise FloatingPointError("The model's states are not finite; check its weights, or set precision to fp32.")
        head = self.model.get_output_embeddings().weight
        student.learn(RowChanges(self.start, *features, hidden.cpu(), ranks.runtime.dtype, head))
        del features, self.start  # what was read of its mapped file would stay in memory
        give_back_memory()
        student.objectives = [one for make in OBJECTIVES if (one := make(spec, pairing, student))]
        self._begin()
        with torch.no_grad():
            plain = Loss(float(student.head_loss(hidden, labels)[0]), len(labels), student.bytes_in(labels))
        self.start_loss = self.validate() if any(one.judges for one in student.objectives) else plain

    def warm_start_cost(self) -> float:
        reading = self.spec.reading and not self.settings.origin and TeacherCache.open(self.spec.reading)
        return _WARM_START_COST * reading.windows.size if reading else 0

    def warm_start(self) -> None:
        for objective in self.student.objectives:
            objective.warm_start()
        self.ranks.agree(list(self.student.changes.parameters()))

    def validate(self) -> Loss:
        return validate(self.student, self.validation, self.ranks)

    def _losses(self, numbers: range) -> tuple[Tensor, tuple[float, int, int]]:
        examples = self.student.examples(self.windows.training(numbers))
        loss, nats = self.replicated(examples, numbers)
        return loss, (float(nats), len(examples.labels), self.student.bytes_in(examples.labels))

    def report(self) -> Json:
        replayed = {"replayed_tokens": self.windows.replayed(self.schedule.windows) * self.schedule.length}
        if chats := self.windows.chats(self.schedule.windows):
            replayed["chat_tokens"] = chats * self.schedule.length
        return replayed | {key: value for one in self.student.objectives for key, value in one.report().items()}
