"""Training, judged by the files that it writes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import architectures
import numpy as np
import pytest
import tiny
import torch
from running import ONE_THREAD, built, invoke_json, states, weights, write_jsonl, write_yaml
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline import InputError
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.data.windows import DenseWindows, Mix, Windows, with_repeated_span
from tokengraft.pipeline.model.adapters.language import Causal
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary

CHAT = "{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
CHAT += "{% if add_generation_prompt %}<|user|>assistant\n{% endif %}"


def trained(workflow, outputs, name="t", **settings):
    dotted = {key.replace("__", ".") if "__" in key else f"train.{key}": value for key, value in settings.items()}
    tasks.run(workflow, settings=dotted, name=name, outputs=outputs, until="train")
    return outputs / "runs" / name


def losses(run):
    return json.loads((run / "train/losses.json").read_text())


def validation_from_files(run, outputs):
    """What the saved model scores on training's own validation windows."""
    record = json.loads((run / "run.json").read_text())
    settings, vocabulary = build_workflow(record["workflow"], {}), load_vocabulary(run / "model")
    files = TokenFiles.open(outputs / "store" / record["artifacts"]["tokens"])
    examples = Causal().examples(Windows(files, vocabulary, 32, settings.train, 0, 0).validation(2048), vocabulary)
    logits = AutoModelForCausalLM.from_pretrained(run / "model")(examples.inputs).logits.flatten(0, 1)
    nats = torch.nn.functional.cross_entropy(logits, examples.labels, reduction="sum").item()
    return nats / np.log(2) / vocabulary.lengths[examples.labels.numpy()].sum()


@pytest.mark.parametrize(("body", "untie"), [("frozen", False), ("lora", True), ("full", False)])
def test_the_saved_model_is_the_one_that_was_trained(workflow, outputs, body, untie):
    """Trained as two copies, one of them would be thrown away on saving."""
    run = trained(workflow, outputs, body=body, init__untie=untie)
    curve = losses(run)["validation"]
    assert curve[-1]["bits_per_byte"] < curve[0]["bits_per_byte"]
    assert validation_from_files(run, outputs) == pytest.approx(curve[-1]["bits_per_byte"], rel=1e-3)
    before, after = weights(run / "init"), weights(run / "train")
    assert (
        json.loads((run / "train/config.json").read_text())["tie_word_embeddings"]
        == (not untie)
        == ("lm_head.weight" not in after)
    )
    name = "model.layers.0.mlp.up_proj.weight"
    assert before[name].equal(after[name]) == (body == "frozen")


@pytest.mark.parametrize("architecture", [pytest.param("llama", marks=pytest.mark.slow), "phi"])
def test_training_only_new_rows_leaves_old_ones_bit_identical(
    workflow, tmp_path, source_tokenizer, english, architecture
):
    source = tiny.pretrained(source_tokenizer, english, architecture, steps=30)
    workflow["model"] = str(tiny.save(tmp_path / "source", source_tokenizer, source))
    size = len(source_tokenizer)
    run = trained(workflow, tmp_path / "o", rows="new", tokenizer__mode="extend", tokenizer__vocab_size=size + 40)
    start, end = (AutoModelForCausalLM.from_pretrained(run / stage) for stage in ("init", "train"))
    for (name, before), after in zip(start.named_parameters(), end.parameters(), strict=True):
        original = source.state_dict()[name]
        assert after[: len(original)].equal(original)
        assert len(after) == len(original) or not after[size:].equal(before[size:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_half_precision_checkpoints_train_and_keep_their_dtype(
    workflow, tmp_path, source_folder, source_tokenizer, dtype
):
    """Weights that were trained in half precision would stall or overflow."""
    source = AutoModelForCausalLM.from_pretrained(source_folder, dtype=dtype)
    workflow |= {"model": str(tiny.save(tmp_path / "half", source_tokenizer, source)), "precision": "bf16"}
    run = trained(workflow, tmp_path / "o", body="frozen")
    assert losses(run)["validation"][-1]["bits_per_byte"] < losses(run)["validation"][0]["bits_per_byte"]
    assert {tensor.dtype for tensor in weights(run / "train").values()} == {dtype}
    assert weights(run / "train")["model.norm.weight"].equal(source.model.norm.weight)


@pytest.mark.parametrize(("body", "words"), [("frozen", "set train.body"), ("lora", "use 0 to 1")])
def test_blocks_that_cannot_train_are_refused_before_any_stage(workflow, tmp_path, body, words):
    with pytest.raises(InputError, match=words):
        tasks.run(workflow, settings={"train.body": body, "train.blocks": [0, 2]}, outputs=tmp_path, dry_run=True)


@pytest.mark.parametrize("config", [{"model_type": "albert"}, {"model_type": "longformer", "attention_window": 16}])
def test_masked_models_that_share_blocks_or_pad_their_input_train(workflow, tmp_path, english, ukrainian, config):
    tokenizer = architectures.tokenizer_for("roberta", [*english, *ukrainian[:1]])
    sizes = architectures.MASKED["roberta"] | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(**config, **sizes))
    workflow["model"] = str(tiny.save(tmp_path / "source", tokenizer, model))
    curve = losses(trained(workflow, tmp_path / "o", init__method="retok", tokens=512))["validation"]
    assert curve[-1]["bits_per_byte"] < curve[0]["bits_per_byte"]


def test_a_loss_that_is_not_finite_fails_and_caches_nothing(workflow, outputs):
    before = set(outputs.glob("store/train-*"))
    with pytest.raises(tasks.StageFailed, match="not finite") as failure:
        trained(workflow, outputs, learning_rate=1e30)
    assert states(failure.value.result)["train"] == "failed" and set(outputs.glob("store/train-*")) == before


def test_a_finished_run_is_trained_further(workflow, outputs):
    first = losses(outputs / "runs/first")
    further = losses(
        trained(workflow | {"train": workflow["train"] | {"from": str(outputs / "runs/first/model")}}, outputs)
    )
    assert further["validation"][0]["bits_per_byte"] == pytest.approx(
        first["validation"][-1]["bits_per_byte"], rel=1e-3
    )
    assert further["validation"][-1]["bits_per_byte"] < first["validation"][-1]["bits_per_byte"]
    assert (further["steps_in_all"], further["tokens_in_all"]) == (2 * first["steps_in_all"], 2048)


def test_further_training_is_not_tested_on_what_any_earlier_run_trained_on(workflow, outputs, tmp_path):
    def go_on(name, earlier, corpus):
        model = str(outputs / "runs" / earlier / "model")
        train = workflow["train"] | {"from": model, "tokens": 64}
        changes = {"corpus": workflow["corpus"] | corpus, "tokenizer": {"mode": "adopt", "from": model}, "train": train}
        return tasks.run(workflow | changes | {"init": {"method": "mean"}}, name=name, outputs=outputs, until="train")

    other = {"train": str(write_jsonl(tmp_path / "other.jsonl", tiny.documents(tiny.UKRAINIAN, seed=1)))}
    go_on("second", "first", other)
    with pytest.raises(InputError, match=r"train\.from was trained on \d+ of this run's test documents"):
        go_on("third", "second", other | {"test": str(outputs / "runs/first/corpus/train.parquet")})


@pytest.mark.parametrize("copied", [".", "runs/first", "runs/first/model"])
@pytest.mark.slow
def test_the_earlier_text_is_found_in_a_copy_or_said_to_be_gone(workflow, outputs, tmp_path, caplog, copied):
    shutil.copytree(outputs / copied, tmp_path / "laptop" / copied)
    model = str(tmp_path / "laptop/runs/first/model")
    corpus = {
        "train": str(write_jsonl(tmp_path / "other.jsonl", tiny.documents(tiny.UKRAINIAN, seed=1))),
        "test": str(outputs / "runs/first/corpus/train.parquet"),
    }
    workflow |= {"corpus": workflow["corpus"] | corpus, "tokenizer": {"mode": "adopt", "from": model}}
    workflow |= {"init": {"method": "mean"}, "train": workflow["train"] | {"from": model, "tokens": 64}}
    if copied.endswith("model"):
        trained(workflow, tmp_path / "fresh")
        assert "Not all of the text that train.from was trained on is left" in caplog.text
    else:
        with pytest.raises(InputError, match=r"train\.from was trained on \d+ of"):
            trained(workflow, tmp_path / "fresh")


def test_further_training_goes_on_after_outputs_has_moved(workflow, outputs, tmp_path):
    settings = {"train.from": str(outputs / "runs/first/model")}
    tasks.run(workflow, settings=settings, name="t", outputs=outputs, until="init")
    moved = outputs.rename(tmp_path / "moved")
    invoke_json("rerun", "t", "--until", "train", "--outputs", moved)
    assert losses(moved / "runs/t")["tokens_in_all"] == 2048


@pytest.mark.parametrize("size", [330, 350])
def test_further_training_with_another_vocabulary_is_refused_before_init(workflow, outputs, size):
    workflow["tokenizer"]["vocab_size"] = size
    if size > 340:  # a small corpus might have given fewer tokens, so only the tokenizer itself can tell
        tasks.run(workflow, outputs=outputs, until="tokenizer")
    with pytest.raises(InputError, match=r"train\.from has"):
        tasks.run(workflow, settings={"train.from": str(outputs / "runs/first/model")}, outputs=outputs, dry_run=True)


@pytest.mark.parametrize("body", ["lora", "full"])
@pytest.mark.slow
def test_training_in_bf16_does_not_round_an_fp32_body(workflow, outputs, body):
    run = trained(workflow | {"precision": "bf16"}, outputs, tokens=256, body=body, body_learning_rate=1e-6)
    before, after = (weights(run / stage)["model.layers.0.mlp.up_proj.weight"] for stage in ("init", "train"))
    assert 0 < (after - before).abs().max() < 1e-5


@pytest.mark.slow
def test_shards_of_any_name_are_part_of_the_cache_keys(workflow, tmp_path, source_tokenizer, source_model):
    folder = tiny.save(tmp_path / "sharded", source_tokenizer, source_model, max_shard_size="40KB")
    for path in list(folder.glob("model-*")):
        path.rename(folder / f"part-{path.name}")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"part-model-0'))
    workflow["model"] = str(folder)

    def first_loss(method):
        return losses(trained(workflow, tmp_path / "o", tokens=64, init__method=method))["training"][0]

    retok = first_loss("retok")
    assert first_loss("mean") != retok
    shard = sorted(folder.glob("part-*"))[-1]
    save_file({name: 2 * part for name, part in load_file(shard).items()}, shard)
    assert first_loss("retok") != retok


def test_a_student_learns_its_teachers_distribution_and_drafts_for_it(workflow, tmp_path, target_tokenizer, ukrainian):
    teacher = tiny.pretrained(target_tokenizer, ukrainian, vocab_size=384)
    folder = str(tiny.save(tmp_path / "teacher", target_tokenizer, teacher))
    workflow["tokenizer"] = {"mode": "adopt", "from": folder}
    ids = torch.tensor([[0, *target_tokenizer(ukrainian[-1])["input_ids"][:31]]])
    wanted, accepted = teacher(ids).logits[..., :360].softmax(-1), []
    for name, settings in (("plain", {}), ("taught", {"teacher": folder, "teacher_weight": 1.0})):
        student = AutoModelForCausalLM.from_pretrained(
            trained(workflow, tmp_path / "o", name, tokens=4096, **settings) / "model"
        )
        # The share of its drafts that speculative sampling accepts.
        accepted.append(student(ids).logits[..., :360].softmax(-1).minimum(wanted).sum(-1).mean())
    assert accepted[1] > max(accepted[0], 0.6) and student.config.vocab_size == teacher.config.vocab_size


def test_a_student_is_judged_by_its_teacher_and_within_its_context(workflow, tmp_path, target_tokenizer, english):
    """This teacher knows no Ukrainian, so learning from it makes the student worse on the corpus."""
    teacher = tiny.pretrained(target_tokenizer, english, "gpt2", steps=30, max_position_embeddings=48)
    workflow["tokenizer"] = {"mode": "adopt", "from": str(tiny.save(tmp_path / "teacher", target_tokenizer, teacher))}
    run = trained(workflow, tmp_path / "o", teacher="{tokenizer.from}", teacher_weight=1.0, sequence_length=64)
    first, *_, last = losses(run)["validation"]
    assert last["taught"] < first["taught"] and last["bits_per_byte"] > first["bits_per_byte"]
    assert json.loads((run / "train/report.json").read_text())["kept_step"] == last["step"]


@pytest.mark.slow
def test_a_student_keeps_its_tokenizer_and_follows_a_teacher_with_another(
    workflow, tmp_path, target_tokenizer, ukrainian
):
    """The corpus has the teacher's words in an order that the teacher finds unlikely."""
    swapped = tiny.documents([tiny.UKRAINIAN[i] for i in (1, 0, 2)])
    workflow["corpus"]["train"] = str(write_jsonl(tmp_path / "swapped.jsonl", swapped))
    workflow["tokenizer"] = {"mode": "adopt", "from": workflow["model"]}
    teacher = tiny.pretrained(target_tokenizer, ukrainian, vocab_size=384)
    taught = {"teacher": str(tiny.save(tmp_path / "teacher", target_tokenizer, teacher)), "teacher_weight": 1}
    plain, curve = (
        losses(trained(workflow, tmp_path / "o", tokens=4096, sequence_length=64, **settings))["validation"]
        for settings in ({}, taught)
    )
    assert curve[-1]["taught"] < curve[0]["taught"] and curve[-1]["bits_per_byte"] > plain[-1]["bits_per_byte"]


def windows_of(vocabulary, corpus, weights=(1.0,), retain=(), **settings):
    files = TokenFiles([np.asarray(stream) for stream in corpus], list(weights), np.asarray(retain, int), np.zeros(0))
    workflow = build_workflow({"model": "m", "train": {"repeated_spans": 0}}, settings)
    return Windows(files, vocabulary, 16, workflow.train, workflow.corpus.retain_share, 0)


def test_every_documents_end_is_a_label(source_tokenizer):
    """Where padding is the end token, masking by id teaches a model never to stop."""
    vocabulary = as_vocabulary(source_tokenizer)
    stream = vocabulary.stream(["the cat", "a dog sees the old house"] * 40)[:160]
    labels = Causal().examples(windows_of(vocabulary, [stream]).training(range(10)), vocabulary).labels
    assert sorted(labels.tolist()) == sorted(stream.tolist()) and vocabulary.end in stream


def test_replay_and_languages_get_their_shares(source_tokenizer):
    streams = [np.full(100, token) for token in (1, 2, 3)]
    windows = windows_of(
        as_vocabulary(source_tokenizer), streams[:2], (3, 1), streams[2], **{"corpus.retain_share": 0.2}
    )
    assert np.bincount(windows.training(range(100))[:, 0]).tolist() == [0, 60, 20, 20]


def test_random_splits_keep_the_text(target_tokenizer, ukrainian):
    vocabulary = as_vocabulary(target_tokenizer)
    plain, split = (
        windows_of(vocabulary, [vocabulary.stream(ukrainian)], **{"train.random_splits": rate}).training(range(1))[0]
        for rate in (0, 0.5)
    )
    spelled = [b"".join(vocabulary.tokens[i] for i in ids) for ids in (plain, split)]
    assert spelled[0].startswith(spelled[1]) and len(spelled[1]) < len(spelled[0])


def test_a_repeated_span_is_an_earlier_stretch_of_the_window():
    for seed in range(50):
        window = with_repeated_span(np.arange(32), np.random.default_rng(seed))
        assert len(window) == 32 and 4 <= 32 - len(set(window)) <= 12


@pytest.mark.parametrize("space", [" ", ""])
def test_quotes_are_the_passages_own_phrases_in_the_tokens_that_are_generated(target_tokenizer, ukrainian, space):
    vocabulary = as_vocabulary(target_tokenizer)
    stream = vocabulary.encode([space.join(" ".join(ukrainian).split())])[0]
    files, settings = TokenFiles([stream], [1.0], stream[:0], stream[:0]), build_workflow({"model": "m"}, {}).train
    letters = np.array([vocabulary.index[bytes([byte])] for byte in range(256)])

    def spelled(ids):
        return letters[list(b"".join(vocabulary.tokens[i] for i in ids))]

    windows = Windows(files, vocabulary, 200, settings, 0, 0, Mix(quotes=0.5, as_generated=spelled))
    assert [windows.quotes(count) for count in range(5)] == [0, 0, 1, 1, 2]
    for window in windows.training(range(1, 20, 2)):
        passage, (_, *phrases, _) = vocabulary.decode(window[:90]), vocabulary.decode(window[90:]).split("\n")
        assert phrases and all(phrase in passage for phrase in phrases)
        assert (vocabulary.lengths[window[90:]] == 1).all() and vocabulary.lengths[window[:90]].mean() > 1.5


def test_dense_windows_hold_more_new_tokens_and_favour_the_rare(source_tokenizer):
    vocabulary = as_vocabulary(source_tokenizer)
    old, common, *rare = [i for i, token in enumerate(vocabulary.tokens) if token.startswith(b" ")][:5]
    stream = np.random.default_rng(0).choice([old, common, *rare], 20_000, p=[0.85, 0.12, 0.01, 0.01, 0.01])
    dense = DenseWindows(windows_of(vocabulary, [stream]), np.isin(np.arange(len(vocabulary)), [common, *rare]))
    ids = np.concatenate([dense(number) for number in range(200)])
    assert len(ids) == 200 * 16 and (ids != old).mean() > 0.5
    assert np.isin(ids, rare).sum() > 0.5 * (ids == common).sum()


@pytest.mark.parametrize(
    ("settings", "is_adapted"),
    [({}, True), ({"train.rows": "new"}, False), ({"tokenizer.read_only": True}, False)],
)
def test_the_backbone_is_adapted_unless_a_setting_promises_the_sources(workflow, outputs, settings, is_adapted):
    workflow["tokenizer"] = {"mode": "extend", "vocab_size": len(load_vocabulary(Path(workflow["model"]))) + 40}
    tasks.run(workflow, settings=settings | {"init.method": "retok"}, name="t", outputs=outputs, until="train")
    before, after = (weights(outputs / "runs/t" / stage) for stage in ("init", "train"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and any("self_attn" in name for name in changed) == is_adapted


def test_conversations_are_trained_through_the_chat_template(workflow, tmp_path, english, ukrainian):
    tokenizer = tiny.byte_level(english, specials=(tiny.END, "<|user|>", "<|end|>"))
    tokenizer.chat_template = CHAT
    chats = [
        [{"role": "user", "content": text[:30] + "<|end|>"}, {"role": "assistant", "content": text}]
        for text in ukrainian
    ]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    workflow["model"] = str(tiny.save(tmp_path / "chat", tokenizer, tiny.model(tokenizer)))
    run = trained(workflow, tmp_path / "o", corpus__train=str(tmp_path / "chat.jsonl"), init__method="retok")
    vocabulary, stream = (
        load_vocabulary(run / "model"),
        TokenFiles.open(next((tmp_path / "o").glob("store/tokens-*"))).corpus[0],
    )
    assert (stream == vocabulary.tokenizer.token_to_id("<|end|>")).sum() == 2 * (stream == vocabulary.end).sum() > 0
    plain = [{"role": "user", "content": "кіт"}]
    expected = AutoTokenizer.from_pretrained(run / "model").apply_chat_template(plain, add_generation_prompt=True)[
        "input_ids"
    ]
    assert ChatEncoder(vocabulary).encode(plain, prompt=True).tolist() == expected


def test_several_languages_are_scored_apart(workflow, outputs, tmp_path, english):
    languages = {
        "uk": workflow["corpus"].pop("train"),
        "en": {"train": str(write_jsonl(tmp_path / "en.jsonl", english)), "weight": 2},
    }
    metrics = tasks.run(workflow, settings={"corpus.languages": languages}, outputs=outputs)["metrics"]
    before, after = (metrics[name]["languages"] for name in ("source", "trained"))
    assert before["en"]["bits_per_byte"] < before["uk"]["bits_per_byte"] > after["uk"]["bits_per_byte"]


@pytest.mark.slow
def test_a_tracker_gets_the_losses(workflow, outputs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = trained(workflow, outputs, tokens=256, tracker="tensorboard")
    logged = EventAccumulator(str(run / "logs/tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx(losses(run)["training"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "body", "mode"), [("ddp", "lora", "replace"), ("fsdp", "lora", "extend"), ("fsdp", "full", "replace")]
)
def test_two_processes_train_as_one_does_and_resume(workflow, outputs, tmp_path, strategy, body, mode):
    """Both warm starts run under `extend`, and the teacher is live past its cache."""
    from running import spawn, wait_for

    workflow["tokenizer"] = {"mode": mode, "vocab_size": 360}
    workflow["train"] |= {
        "tokens": 32 * 3 * 60,
        "read_tokens": 4096,
        "batch_size": 3,
        "body": body,
        "body_start": 0.1,
        "checkpoint_steps": 10,
    }
    other = shutil.copytree(outputs, tmp_path / "other", symlinks=True)
    alone = trained(workflow, outputs)
    workflow["train"] |= {"processes": 2, "strategy": strategy}
    process = spawn("run", write_yaml(tmp_path / "t.yaml", workflow), "--until", "train", "--outputs", other)
    wait_for(lambda: list(other.glob("work/train-*/checkpoints/step-*")), process)
    process.kill()
    process.communicate()
    result = invoke_json("rerun", "t", "--until", "train", "--outputs", other)
    assert 0 < result["stages"]["train"]["resumed_from_step"] < 60
    assert json.loads((other / "runs/t/train/report.json").read_text())["processes"] == 2
    assert losses(other / "runs/t")["training"] == pytest.approx(losses(alone)["training"], rel=5e-3)
    assert validation_from_files(other / "runs/t", other) == pytest.approx(
        validation_from_files(alone, outputs), rel=5e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_what_fsdp_began_one_process_finishes(workflow, tmp_path, english, ukrainian, architecture):
    from running import spawn, wait_for

    outputs = tmp_path / "o"
    workflow["model"] = str(architectures.save(tmp_path / "source", architecture, [*english, *ukrainian]))
    workflow["train"] |= {"tokens": 32 * 2 * 200, "body": "full", "body_start": 0, "checkpoint_steps": 5}
    sharded = ("--set", "train.processes=2", "--set", "train.strategy=fsdp")
    process = spawn("run", write_yaml(tmp_path / "t.yaml", workflow), *sharded, "--outputs", outputs)
    wait_for(lambda: list(outputs.glob("work/train-*/checkpoints/step-*")), process)
    process.kill()
    process.communicate()
    report = json.loads((trained(workflow, outputs) / "train/report.json").read_text())
    assert report["processes"] == 1 and report["resumed_from_step"] >= 5


@pytest.mark.slow
def test_a_clusters_own_launcher_trains_and_publishes(workflow, outputs):
    tasks.run(workflow, settings={"train.tokens": 512}, name="c", outputs=outputs, until="init")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launcher, "-m", "tokengraft.tasks.cluster", "c", "--outputs", outputs]
    subprocess.run(command, env=ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    assert json.loads((outputs / "runs/c/train/report.json").read_text())["processes"] == 2
    assert built(invoke_json("rerun", "c", "--outputs", outputs)) == ["eval"]
