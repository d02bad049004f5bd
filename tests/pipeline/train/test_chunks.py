"""A teacher with another vocabulary."""

import json

import numpy as np
import pytest
import tiny
import torch
from running import write_jsonl

from tokengraft import tasks
from tokengraft.pipeline.model.adapters.language import Causal
from tokengraft.pipeline.train.objectives.chunks import ChunkTeacher
from tokengraft.pipeline.vocab.files import as_vocabulary


@pytest.fixture(scope="module")
def teacher(target_tokenizer, english, ukrainian):
    return tiny.pretrained(target_tokenizer, [*ukrainian, *english[:10]], "gpt_neox")


def loss_of(objective, student, vocabulary, text):
    examples = Causal().examples(vocabulary.stream([text])[None, :40], vocabulary)
    logs = student(examples.inputs).logits[0].log_softmax(-1)
    nats = torch.nn.functional.nll_loss(logs, examples.labels, reduction="sum")
    return objective.on_predictions(examples, ())(slice(0, len(logs)), logs, nats), nats


def test_a_student_that_is_its_teacher_has_nothing_to_learn(source_model, source_tokenizer, english):
    """What is left is the cost of the window's ends, which no chunk covers."""
    vocabulary = as_vocabulary(source_tokenizer)
    objective = ChunkTeacher(source_model, vocabulary, vocabulary, 1.0)
    ids = vocabulary.stream([english[0]])[:40]
    starts, ends, _ = objective._chunks(ids[None])
    each = Causal().token_losses(source_model, vocabulary, torch.from_numpy(ids), 0)
    loss, _ = loss_of(objective, source_model, vocabulary, english[0])
    assert len(starts) > 10 and np.array_equal(starts[1:], ends[:-1])
    assert loss.item() == pytest.approx((each[: starts[0]].sum() + each[ends[-1] :].sum()).item(), abs=1e-3)


def test_a_chunk_costs_the_teacher_its_own_tokens_for_the_same_bytes(teacher, target_tokenizer, source_tokenizer):
    theirs, ours = as_vocabulary(target_tokenizer), as_vocabulary(source_tokenizer)
    text = "кіт бачить місто. моя сестра малює ранок."
    window = ours.encode([text])[0]
    starts, ends, nats = ChunkTeacher(teacher, theirs, ours, 1.0)._chunks(window[None])
    openers = [i for i, token in enumerate(theirs.tokens) if token[:1].isspace() or theirs.special[i]]
    assert len(nats) >= 4
    for start, end, found in zip(starts, ends, nats, strict=True):
        before, through = theirs.encode([ours.decode(window[:start]), ours.decode(window[:end])])
        logs = teacher(torch.tensor([[theirs.start, *through]])).logits[0].log_softmax(-1)
        expected = logs[range(len(before), len(through)), through[len(before) :]].sum() + logs[-1, openers].logsumexp(0)
        assert found == pytest.approx(-expected.item(), abs=1e-3)


def test_a_student_keeps_its_tokenizer_and_follows_its_teacher(workflow, tmp_path, teacher, target_tokenizer):
    """The corpus has the teacher's words in an order that the teacher finds unlikely."""
    swapped = tiny.documents([tiny.UKRAINIAN[i] for i in (1, 0, 2)])
    workflow["corpus"]["train"] = str(write_jsonl(tmp_path / "swapped.jsonl", swapped))
    workflow["tokenizer"] = {"mode": "adopt", "from": workflow["model"]}
    folder, curves = str(tiny.save(tmp_path / "teacher", target_tokenizer, teacher)), {}
    for name, settings in {"plain": {}, "taught": {"train.teacher": folder, "train.teacher_weight": 1}}.items():
        settings |= {"train.tokens": 4096, "train.sequence_length": 64}
        tasks.run(workflow, settings=settings, name=name, outputs=tmp_path / "o", until="train")
        curves[name] = json.loads((tmp_path / f"o/runs/{name}/train/losses.json").read_text())["validation"]
    assert curves["taught"][-1]["taught"] < curves["taught"][0]["taught"]
    assert curves["taught"][-1]["bits_per_byte"] > curves["plain"][-1]["bits_per_byte"]
