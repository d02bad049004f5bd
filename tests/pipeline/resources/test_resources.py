import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from tokengraft.pipeline.config.workflow_file import build_workflow, read_workflow_file
from tokengraft.pipeline.resources.check import check_resources
from tokengraft.pipeline.resources.estimate import Machine
from tokengraft.pipeline.system.errors import InputError

GB = 1e9
LAPTOP, ONE_GPU = Machine(12 * GB, (), 500 * GB), Machine(128 * GB, (80 * GB,), 500 * GB)
SHARDED = {"train.body": "full", "train.processes": 4, "train.strategy": "fsdp"}


@pytest.fixture
def estimate(tmp_path):
    """For Llama 3 8B, of which there is only the config."""
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "dtype": "bfloat16"}
    AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path)

    def estimate(machine, settings, stages=("init", "train", "eval"), content=None, teacher_folder=None):
        workflow = build_workflow(content or {"model": "llama", "precision": "bf16"}, settings)
        rows = workflow.tokenizer.size or 65536
        return check_resources(tmp_path, workflow, rows, tmp_path / "outputs", stages, machine, teacher_folder)

    return estimate


def test_an_8b_model_fits_one_large_gpu(estimate):
    report = estimate(ONE_GPU, {"train.body": "lora"})
    assert report["parameters"] == 8_030_261_248
    assert (report["download_gb"], report["stages"]["init"]["disk_gb"]) == (16.1, 15.0)
    assert 16 < report["stages"]["eval"]["gpu_gb"] < report["stages"]["train"]["gpu_gb"] < 50


def test_the_8b_recipe_fits_one_80_gb_gpu_with_room_to_spare(estimate):
    recipe = read_workflow_file(Path(__file__).parents[3] / "workflows/8b.yaml")
    assert estimate(ONE_GPU, {}, content=recipe)["gpu_gb"] < 60


def test_only_the_blocks_that_train_are_charged_for(estimate):
    assert 32 < estimate(ONE_GPU, {"train.body": "full", "train.blocks": [0, -1]}, ["train"])["gpu_gb"] < 70


def test_a_teacher_is_counted(estimate, tmp_path):
    small_gpu = Machine(128 * GB, (40 * GB,), 500 * GB)
    alone, taught = (estimate(ONE_GPU, {}, ["train"], teacher_folder=folder)["gpu_gb"] for folder in (None, tmp_path))
    assert taught - alone == pytest.approx(16.1, abs=0.11)
    AutoConfig.for_model("llama", num_hidden_layers=80).save_pretrained(tmp_path / "teacher")
    with pytest.raises(InputError, match=r"choose a smaller train\.teacher"):
        estimate(small_gpu, {}, ["train"], teacher_folder=tmp_path / "teacher")


def test_generating_text_needs_the_whole_model(estimate):
    with pytest.raises(InputError, match=r"Generating text .* 17\.6 GB .* corpus\.retain"):
        estimate(LAPTOP, {"init.method": "retok"}, ["generated", "init"])


def test_surgery_alone_fits_a_laptop(estimate):
    assert estimate(LAPTOP, {"init.method": "retok"}, ["init"])["host_gb"] < 6.3


@pytest.mark.parametrize(
    ("machine", "settings", "words"),
    [
        (
            LAPTOP,
            {},
            "init stage .* memory but has 12.0 GB; set init.method to retok and stop with --until init",
        ),
        (Machine(30 * GB, (), 500 * GB), {"precision": "fp32"}, "set precision to bf16"),
        (ONE_GPU, {"train.body": "full"}, "GPU memory but has 80.0 GB; set train.body to lora"),
        (Machine(128 * GB, (39 * GB,), 500 * GB), {"train.sequence_length": 2048}, "train.gradient_checkpointing"),
        (ONE_GPU, {"train.processes": 8}, "there are 1 GPUs"),
        (Machine(128 * GB, (24 * GB,) * 4, 900 * GB), SHARDED, "GPU memory .* train.body to lora"),
        (Machine(128 * GB, (80 * GB,), 20 * GB), {}, "disk but 20.0 GB are free.*--outputs"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_setting_that_helps(estimate, machine, settings, words):
    with pytest.raises(InputError, match=words):
        estimate(machine, settings)


@pytest.mark.parametrize("key", ["tokenizer.vocab_size", "train.lora_rank", "train.read_tokens"])
def test_a_runaway_setting_is_named_and_the_advice_fits(estimate, key):
    settings = {"train.body": "lora", key: 10**9}
    with pytest.raises(InputError) as refusal:
        estimate(ONE_GPU, settings)
    advised = dict(re.findall(r"(?:set|lower) (\S+) to (\w+)", str(refusal.value)))
    assert list(advised) == [key]
    assert estimate(ONE_GPU, settings | advised)["gpu_gb"] < 80


def test_windows_are_no_longer_than_the_models_context(estimate):
    assert estimate(ONE_GPU, {"train.sequence_length": 10**9}) == estimate(ONE_GPU, {"train.sequence_length": 2048})


def test_a_tiny_model_fits_this_machine(source_folder, tmp_path):
    report = check_resources(source_folder, build_workflow({"model": "tiny"}, {}), 400, tmp_path / "not/yet")
    assert (list(report["stages"]), report["download_gb"]) == (["init", "train", "eval"], 0)


def test_fsdp_shares_out_what_ddp_repeats(estimate):
    four_gpus = Machine(256 * GB, (80 * GB,) * 4, 900 * GB)
    settings = {"train.body": "full", "train.processes": 4}
    assert estimate(four_gpus, settings | {"train.strategy": "fsdp"})["gpu_gb"] < 60
    with pytest.raises(InputError, match="GPU memory"):
        estimate(four_gpus, settings)


def test_a_batch_that_can_be_read_in_parts_is_not_refused(estimate):
    assert estimate(ONE_GPU, {})["gpu_gb"] < estimate(ONE_GPU, {"train.batch_size": 10**6})["gpu_gb"] == 80


def test_an_extension_is_charged_for_its_new_rows_and_not_for_the_old(estimate):
    def training(mode, size):
        return estimate(ONE_GPU, {"tokenizer.mode": mode, "tokenizer.vocab_size": size}, ["train"])["gpu_gb"]

    assert training("extend", 129280) < training("extend", 144640) < training("replace", 129280) - 20


def test_the_time_follows_the_work_and_the_speed(tmp_path):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)

    def seconds(speed, tokens):
        workflow, machine = build_workflow({"model": "llama"}, {"train.tokens": tokens}), Machine(1e12, (), 1e12, speed)
        return check_resources(tmp_path, workflow, 8192, tmp_path, machine=machine, steps=["train"])["seconds"]

    assert seconds(0, 10**5) is None
    assert seconds(1e11, 10**5) == pytest.approx(seconds(1e12, 10**6), abs=1)
    assert 2 < seconds(1e11, 10**5) / (10**5 * 6.5e9 / 1e11) < 6  # passes through 6.5B weights
