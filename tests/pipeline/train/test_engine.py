"""The engine under every recipe, in memory."""

import os
import signal
from dataclasses import dataclass, replace

import pytest
import task_models
import tiny
import torch
from running import same_weights, weights
from training import disturb, engine_for, spec_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft.pipeline.model.blocks import FINAL
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.teacher import Teacher
from tokengraft.pipeline.train import checkpoints, language, task
from tokengraft.pipeline.train.batches import validation_tokens
from tokengraft.pipeline.train.student import Loss

SHORT = {"tokens": 384}


def take_steps(engine, phase):
    optimizer = engine.optimizer(phase)
    for step in range(phase.steps):
        engine.step(phase, optimizer, step)


def test_the_warm_starts_are_kept_and_each_one_helps(extension, tmp_path):
    engine = engine_for(extension, tmp_path / "apart")
    scores = [engine.recipe.start]
    for phase in engine.recipe.phases[:2]:
        take_steps(engine, phase)
        scores.append(engine.recipe.validate())
    assert scores[0]["bits_per_byte"] > scores[1]["bits_per_byte"] > scores[2]["bits_per_byte"]
    report = engine_for(extension, tmp_path).train()
    assert [phase.get("kept") for phase in report["phases"]] == [True, True, None]
    assert (report["steps"], report["tokens"], report["kept_step"]) == (16, 1024, 16)


def test_a_warm_start_that_does_harm_leaves_no_trace(replacement, tmp_path):
    harmed, plain = (engine_for(replacement, tmp_path / name, **SHORT) for name in ("harmed", "plain"))
    warm, main = harmed.recipe.phases
    backwards = replace(warm, losses=[replace(loss, weight=-1) for loss in warm.losses])
    harmed.recipe = replace(harmed.recipe, phases=[backwards, main])
    plain.recipe = replace(plain.recipe, phases=plain.recipe.phases[1:])
    assert harmed.train()["phases"][0]["kept"] is False
    plain.train()
    assert same_weights(tmp_path / "harmed/out", tmp_path / "plain/out")


@pytest.mark.parametrize("body", ["lora", "full"])
def test_the_source_teaches_past_its_cache_whatever_the_student_becomes(replacement, tmp_path, body):
    engine = engine_for(replacement, tmp_path, body=body, tokens=1 << 16)
    disturb(engine, 0.05)
    phase, source = engine.recipe.phases[-1], AutoModelForCausalLM.from_pretrained(replacement.source)
    teacher, depths = phase.losses[-1].teacher, [2, FINAL]
    for number, is_cached in ((0, True), (phase.windows - 1, False)):
        batch = phase.batches(*[range(number, number + 1)] * 2)
        assert (teacher.cached.states(batch.windows, "final") is not None) == is_cached
        expected = Teacher(source, teacher.vocabulary).targets(batch, depths).states
        found = {depth: states.float() for depth, states in teacher.targets(batch, depths).states.items()}
        torch.testing.assert_close(found, expected, rtol=0.01 if is_cached else 1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def recipes(extension, tmp_path_factory, english, ukrainian):
    folder = tmp_path_factory.mktemp("task")
    tagger = task_models.save(folder / "source", "tagger", [*english, *ukrainian[:1]])
    read_only = extension.model_copy(update={"teacher_cache": None})
    return {
        "language": (extension, language.recipe),
        "read-only": (read_only, language.read_only_recipe),
        "task": (spec_of(folder, tagger, ukrainian, {"tokenizer.vocab_size": 300}), task.recipe),
    }


@pytest.mark.parametrize(
    ("name", "phase"), [("language", 0), ("language", 1), ("language", 2), ("read-only", 1), ("task", 0)]
)
def test_any_phase_of_any_recipe_resumes_bit_for_bit(recipes, tmp_path, monkeypatch, name, phase):
    monkeypatch.setattr(checkpoints, "_BYTES_PER_FILE", 200_000)
    spec, recipe = recipes[name]

    def engine(folder):
        made = engine_for(spec, tmp_path / folder, recipe, body="lora", read_tokens=2048, **SHORT)
        short = [replace(one, windows=12, batch_size=2) for one in made.recipe.phases]
        made.recipe = replace(made.recipe, phases=short)
        return made

    stopped = engine("stopped")
    step = stopped.step

    def stopping(running, optimizer, number):
        if running is stopped.recipe.phases[phase] and number == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(running, optimizer, number)

    stopped.step = stopping
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    assert read_json(next(tmp_path.glob("stopped/checkpoints/step-*/history.json")))["phase_step"] == 4
    resumed, whole = engine("stopped"), engine("whole")
    assert resumed.train() | {"resumed_from_step": 0} == whole.train()
    assert same_weights(tmp_path / "stopped/out", tmp_path / "whole/out")
    assert resumed.log.losses == whole.log.losses
    assert any(part.any() for key, part in whole.trained.items() if "lora_B" in key)


@pytest.mark.parametrize("body", ["lora", "full"])
def test_only_the_chosen_blocks_train(replacement, tmp_path, body):
    engine_for(replacement, tmp_path, body=body, blocks=[0, -1], **SHORT).train()
    before, after = weights(replacement.start), weights(tmp_path / "out")
    changed = {name.split(".")[2] for name in before if "embed" not in name and not before[name].equal(after[name])}
    assert changed == {"0", "5"}


def test_a_new_loss_is_a_class_and_an_entry(replacement, tmp_path, monkeypatch):
    @dataclass(frozen=True, eq=False, kw_only=True)
    class SmallStates(Loss):
        depths: tuple[int, ...] = (1,)

        def __call__(self, student, teacher, batch):
            return student.states[1].square().sum()

    def size_after_training(folder):
        engine = engine_for(replacement, folder, **SHORT)
        take_steps(engine, phase := engine.recipe.phases[-1])
        return engine.recipe.student(phase.batches(range(2), range(2)), [SmallStates()]).item()

    plain = size_after_training(tmp_path / "plain")
    monkeypatch.setattr(language, "LOSSES", [*language.LOSSES, lambda context, source: [SmallStates(weight=100)]])
    assert size_after_training(tmp_path / "small") < 0.9 * plain


def test_however_a_batch_is_cut_up_the_losses_are_the_same(extension, tmp_path, monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.train.batches.SOFTMAX_TOKENS", 60)

    def losses(name, **settings):
        engine = engine_for(extension, tmp_path / name, body="lora", batch_size=4, tokens=512, **settings)
        engine.recipe = replace(engine.recipe, phases=engine.recipe.phases[-1:])
        engine.train()
        return engine.at_once, engine.log.losses

    roomy, expected = losses("plain")
    monkeypatch.setattr(Runtime, "free_memory", lambda runtime: 1000)
    cramped, found = losses("cramped", gradient_checkpointing=True)
    assert roomy >= 4 and cramped == 1 and found == pytest.approx(expected, rel=1e-4)


def test_accumulation_is_a_larger_batch(replacement, tmp_path):
    large, summed = (
        engine_for(replacement, tmp_path / str(size), batch_size=size, accumulation=4 // size, **SHORT)
        for size in (4, 2)
    )
    large.train()
    summed.train()
    assert summed.log.losses == pytest.approx(large.log.losses, rel=1e-4)


def test_training_that_makes_things_worse_keeps_the_best_weights(replacement, tmp_path, caplog):
    assert engine_for(replacement, tmp_path, learning_rate=5.0, **SHORT).train()["kept_step"] == 0
    assert "made validation worse" in caplog.text and same_weights(replacement.start, tmp_path / "out")


def scripted(spec, folder, scores, **settings):
    """Forty steps, whose validation after every fourth is given. Returns the engine, and its rate at each step."""
    engine = engine_for(spec, folder, tokens=40 * 32, batch_size=1, validation_steps=4, **settings)
    step, rates = engine.step, []

    def noting(phase, optimizer, number):
        result = step(phase, optimizer, number)
        rates.append(optimizer.param_groups[0]["lr"])
        return result

    def validate():
        return {"bits_per_byte": scores[-(-engine.log.step // 4)]}

    engine.recipe = replace(engine.recipe, phases=engine.recipe.phases[-1:], validate=validate, start=None)
    engine.step = noting
    return engine, rates


STALLS = [2.0, 1.8, 1.7, 1.7, 1.71, 1.7, 1.69, 1.6, 1.6, 1.6, 1.6]


def test_stalled_training_cools_down_before_it_stops_and_resumes_alike(replacement, tmp_path):
    whole, rates = scripted(replacement, tmp_path / "whole", STALLS)
    report = whole.train()
    assert (report["steps"], report["kept_step"], report["tokens"], report["budget"]) == (25, 25, 25 * 32, 40 * 32)
    assert report["stopped_early"] and not report["more_would_help"] and report["phases"][0]["tokens"] == 25 * 32
    assert read_json(tmp_path / "whole/out/losses.json")["tokens_in_all"] == 25 * 32
    assert rates[-1] < rates[20] / 5 and rates[20] > 0.9 * rates[19]
    for every in (11, 25):  # the last checkpoint is in the cooldown, or at its end
        scripted(replacement, folder := tmp_path / str(every), STALLS, checkpoint_steps=every)[0].train()
        assert scripted(replacement, folder, STALLS)[0].train() == report | {"resumed_from_step": 25 // every * every}
        assert same_weights(folder / "out", tmp_path / "whole/out")


@pytest.mark.parametrize(
    ("scores", "settings", "helps"),
    [
        ([2.0, 2.4, 2.3, 2.2, 2.15, 2.1, 2.05, 2.0, 1.9, 1.8, 1.7], {}, True),  # a high rate first leaves the start
        (STALLS, {"body": "lora", "body_start": 0.5}, True),  # the backbone has yet to join
        ([2.0, 1.9, 1.8, 1.7, 1.6, 1.5, 1.4999, 1.4998, 1.4997, 1.4996, 1.4995], {}, False),
        ([2.0, 1.9, 1.8, 1.7, 1.6, 1.5, 1.4, 1.3, 1.2, 1.3, 1.4], {}, False),
    ],
)
def test_training_that_may_still_gain_goes_on_and_says_whether_more_would_help(
    replacement, tmp_path, scores, settings, helps
):
    report = scripted(replacement, tmp_path, scores, **settings)[0].train()
    assert (report["steps"], report["stopped_early"], report["more_would_help"]) == (40, False, helps)


def with_default_validations(spec, folder, tokens, score):
    """The report of a training whose steps do nothing, and whose validation is `score` of the share done."""
    engine = engine_for(spec, folder, tokens=tokens)
    phase = engine.recipe.phases[-1]

    def validate():
        return {"bits_per_byte": score(engine.log.step / phase.steps)}

    held = max(engine.recipe.validation_tokens, validation_tokens(tokens, None))  # more than the tiny corpus has
    engine.recipe = replace(engine.recipe, phases=[phase], validate=validate, start=None, validation_tokens=held)
    engine.step = lambda *_: (1.0, 1.0)
    return engine.train()


@pytest.mark.parametrize("tokens", [1024, 1088])  # an even number of steps, and an odd one
def test_the_shortest_training_tells_a_late_gain_from_an_early_one(replacement, tmp_path, tokens):
    report = with_default_validations(replacement, tmp_path, tokens, lambda done: max(1.5, 2 - done))
    assert report["late_gain"] == 0 and not report["more_would_help"]


def test_a_large_budget_is_validated_often_enough_to_stop_early(replacement, tmp_path):
    report = with_default_validations(replacement, tmp_path, 1 << 18, lambda done: 2 + done)
    assert report["stopped_early"] and report["tokens"] < 0.7 * report["budget"]


@pytest.mark.parametrize("name", ["step-6", "step-0"])
def test_a_damaged_checkpoint_starts_training_again(replacement, tmp_path, caplog, name):
    """A warm start's is of step 0."""
    engine_for(replacement, tmp_path, checkpoint_steps=2, **SHORT).train()
    folder = (tmp_path / "checkpoints/step-6").rename(tmp_path / "checkpoints" / name)
    assert {path.suffix for path in folder.iterdir()} == {".safetensors", ".json"}  # and no pickle
    next(folder.glob("*.safetensors")).write_bytes(b"half")
    assert engine_for(replacement, tmp_path, **SHORT).train()["resumed_from_step"] == 0 and "damaged" in caplog.text


def test_the_source_is_weighed_by_what_it_knows(replacement, tmp_path, source_tokenizer, ukrainian):
    ignorant = tiny.save(tmp_path / "ignorant", source_tokenizer, tiny.model(source_tokenizer))
    spec = spec_of(tmp_path, ignorant, ukrainian, {"train.read_tokens": 512, "init.method": "fitted"})
    weight, knowing = (engine_for(one, tmp_path).recipe.report["source_weight"] for one in (spec, replacement))
    assert weight < 0.1 < 0.4 < knowing


def test_a_chat_source_has_more_say_in_its_extension(deep_source, tmp_path, tmp_path_factory, ukrainian):
    tokenizer = AutoTokenizer.from_pretrained(deep_source)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    chat = tiny.save(tmp_path / "chat", tokenizer, AutoModelForCausalLM.from_pretrained(deep_source))
    settings = {"tokenizer.mode": "extend", "tokenizer.vocab_size": 400, "train.read_tokens": 512}
    specs = (spec_of(tmp_path_factory.mktemp("spec"), one, ukrainian, settings) for one in (deep_source, chat))
    plain, chatting = (engine_for(spec, tmp_path).recipe.report["source_weight"] for spec in specs)
    assert 0 < plain <= 0.5 < chatting
