"""Every stage on a device that is not the CPU, against the same stage on the CPU."""

import shutil
from unittest import mock

import architectures
import numpy as np
import pytest
import running
import tiny
import torch
from accelerate import dispatch_model
from stand_in_device import NAME, StandIn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline import InputError, transplant
from tokengraft.pipeline.align.signal import compute_signal
from tokengraft.pipeline.audit.weights import repeat_probability
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.config.catalog import signals_of
from tokengraft.pipeline.config.stages import EvalSettings
from tokengraft.pipeline.evaluate.passages import hold_out
from tokengraft.pipeline.evaluate.score import score_model
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.model.loading import device_map, load_model
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.generate import generate_documents
from tokengraft.pipeline.train import launch
from tokengraft.pipeline.train.distributed import fast_matmul
from tokengraft.pipeline.train.engine import Engine
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary

pytestmark = pytest.mark.slow  # the stand-in has a process of its own, and runs every operation through Python
ENGLISH, UKRAINIAN = tiny.documents(tiny.ENGLISH), tiny.documents(tiny.UKRAINIAN)
TOLERANCE = {"fp32": 1e-3, "bf16": 0.03}


@pytest.fixture(scope="module")
def stand_in():
    with StandIn() as process:
        yield process


def _evaluate(expression):
    cpu = torch.arange(3.0)
    result = eval(expression, {"torch": torch, "np": np, "cpu": cpu, "there": cpu.to(NAME), "NAME": NAME})
    return result.device.type, result.tolist()


@pytest.mark.parametrize(
    "expression",
    [
        "there + cpu",
        "torch.cat([there, cpu])",
        "cpu[there.long()]",
        "there.gather(0, cpu.long())",
        "cpu.sum().add_(there.sum())",
        "there + there.to(NAME + ':1')",
        "there.normal_(generator=torch.Generator())",
        "torch.rand(3, device=NAME, generator=torch.Generator())",
        "there.numpy()",
        "np.asarray(there)",
        "there.double()",
    ],
)
def test_the_stand_in_refuses_what_an_accelerator_refuses(stand_in, expression):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy|float64"):
        stand_in(_evaluate, expression)


@pytest.mark.parametrize(
    "expression", ["there * cpu[1]", "there[cpu.long()]", "there[np.arange(3)]", "there.zero_().copy_(cpu)"]
)
def test_the_stand_in_allows_what_an_accelerator_allows(stand_in, expression):
    assert stand_in(_evaluate, expression) == (NAME, [0, 1, 2])


def case(*values):
    return pytest.param(*values, id=" ".join(map(str, values)))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory, source_folder):
    """Only `llama` has been trained."""
    folders = {"llama": source_folder}

    def folder(architecture):
        if architecture not in folders:
            texts = [*ENGLISH, *UKRAINIAN[:2]]
            folders[architecture] = architectures.save(tmp_path_factory.mktemp(architecture), architecture, texts)
        return folders[architecture]

    return folder


def _load(folder, precision="fp32"):
    return load_model(folder, Runtime.choose("cpu", precision))


def _published(method, source, target, encoder, settings):
    generator = torch.Generator().manual_seed(0)
    stored, donor = (
        Embeddings(*torch.randn(2, len(tokenizer), 16, generator=generator), torch.zeros(len(tokenizer)))
        for tokenizer in (source, target)
    )
    settings = {"align.cooccurrence.dimensions": 8, "align.cooccurrence.epochs": 1} | settings
    graft = tiny.graft(source, target, stored, settings, donor=donor, train=[*UKRAINIAN[:15], *ENGLISH[:15]])
    graft.encoder = encoder
    for signal in signals_of(method):
        graft.links |= compute_signal(signal, graft).links
    return initialize(method, graft).rows.head.numpy()


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("tokenadapt", {}),
        ("tokalign", {}),
        ("tokalign", {"align.cooccurrence.assignment": "one_to_one"}),
        ("focus", {}),
        ("omp", {"init.omp.anchors": 10}),
        ("omp", {"init.omp.anchors": 4, "init.omp.exact": True}),
    ],
    ids=str,
)
def test_signals_and_published_methods(stand_in, folder_of, source_tokenizer, target_tokenizer, method, settings):
    """The other methods never leave the CPU."""
    args = method, source_tokenizer, target_tokenizer, folder_of("bert"), settings
    np.testing.assert_allclose(stand_in(_published, *args), _published(*args), atol=1e-3)


def _fitted(folder, architecture, variant, precision):
    """The head's rows, and what they make unseen text cost."""
    model = load_model(folder, Runtime(torch.device("cpu"), torch.float32))
    source = AutoTokenizer.from_pretrained(folder)
    target = architectures.tokenizer_for(architecture, [*UKRAINIAN, *ENGLISH[:10]])
    settings = {"precision": precision} | {
        "tied": {"init.untie": False},
        "extend": {"tokenizer.mode": "extend"},
        "signals": {"init.signals": ["containers", "usage"]},
    }.get(variant, {})
    if variant == "chat":
        target.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    donor = tiny.model(target, hidden_size=16) if variant == "donor" else None
    with mock.patch("tokengraft.pipeline.init.fitted.probe._FEWEST_TOKENS", 1536):
        result = transplant(model, source, target, texts=UKRAINIAN, retain=ENGLISH, donor=donor, settings=settings)
    reader = Scorer(result, as_vocabulary(target))
    return Embeddings.of(result).head.numpy(), reader.cross_entropy(
        reader.encode(*tiny.documents(tiny.UKRAINIAN, 2, seed=1))
    )


@pytest.mark.parametrize(
    ("architecture", "variant", "precision"),
    [
        case("llama", "donor", "fp32"),
        case("llama", "tied", "bf16"),
        *(case("llama", variant, "fp32") for variant in ("untied", "tied", "extend", "signals", "chat")),
        *(case("phi", variant, "fp32") for variant in ("untied", "extend", "chat")),
        *(case(architecture, "untied", "fp32") for architecture in ("gemma2", "roberta")),
        case("roberta", "tied", "fp32"),
        *(case(architecture, "untied", "bf16") for architecture in ("llama", "phi", "roberta")),
    ],
)
def test_fitted(stand_in, folder_of, architecture, variant, precision):
    args = folder_of(architecture), architecture, variant
    (rows, cost), (expected_rows, expected_cost) = stand_in(_fitted, *args, precision), _fitted(*args, "fp32")
    assert cost == pytest.approx(expected_cost, rel=TOLERANCE[precision])
    if precision == "fp32":
        # The fit draws rivals at random, and rounding may move a draw.
        assert np.linalg.norm(rows - expected_rows) < 0.1 * np.linalg.norm(expected_rows)


def _train(workflow, outputs, settings, stop_at=None):
    """The losses and the weights. With `stop_at`, training fails at that step and is resumed."""
    step = Engine.step

    def failing(engine, phase, optimizer, number):
        assert phase.is_warm_start or number != stop_at
        return step(engine, phase, optimizer, number)

    def run():
        with mock.patch("tokengraft.pipeline.train.student.LOGITS_PER_BLOCK", 1 << 14):
            return tasks.run(workflow, settings=settings, name="t", outputs=outputs, until="train")

    if stop_at:
        with mock.patch.object(Engine, "step", failing), pytest.raises(tasks.StageFailed, match="AssertionError"):
            run()
    assert run()["stages"]["train"]["resumed_from_step"] == (stop_at or 0)
    losses, weights = read_json(outputs / "runs/t/train/losses.json"), running.weights(outputs / "runs/t/train")
    curve = losses["training"] + [point["bits_per_byte"] for point in losses["validation"]]
    return curve, np.concatenate([weights[name].flatten().numpy() for name in sorted(weights)])


TRAININGS = {
    "frozen": {},
    "tied": {"init.untie": False},
    "extend": {"tokenizer.mode": "extend", "tokenizer.vocab_size": 370},
    "lora": {"train.body": "lora", "train.gradient_checkpointing": True, "train.self_distillation": 1},
    "full": {"train.body": "full", "train.accumulation": 2, "train.batch_size": 1},
    "teacher": {},
    "teacher with other tokens": {},
}


@pytest.mark.parametrize(
    ("architecture", "variant", "precision"),
    [
        case("llama", "lora", "bf16"),
        *(case("llama", variant, "fp32") for variant in TRAININGS),
        *(case("llama", variant, "bf16") for variant in ("frozen", "full", "teacher")),
        *(case(architecture, "frozen", "fp32") for architecture in ("phi", "gemma2", "roberta")),
        *(case(architecture, "full", "bf16") for architecture in ("phi", "gemma2", "roberta", "gpt2", "mixtral")),
        *(case(architecture, "lora", "bf16") for architecture in ("gpt2", "mixtral")),
    ],
)
def test_training_and_resuming(
    stand_in, folder_of, workflow, tmp_path, target_tokenizer, architecture, variant, precision
):
    """Both learn from the CPU's reading: rounding may move one of its draws, which Adam's first step magnifies."""
    workflow["model"] = str(folder_of(architecture))
    workflow["train"]["read_tokens"] = 1024 if precision == "fp32" else 0
    workflow["corpus"]["retain"] = str(running.write_jsonl(tmp_path / "en.jsonl", ENGLISH))
    settings = {"init.method": "retok", "train.tokens": 256, "train.checkpoint_steps": 3, "precision": "fp32"}
    settings |= TRAININGS[variant]
    if variant.startswith("teacher"):
        teacher = str(tiny.save(tmp_path / "teacher", target_tokenizer, tiny.model(target_tokenizer, "phi")))
        settings["train.teacher"] = teacher
        workflow["tokenizer"] = {"mode": "adopt", "from": teacher if variant == "teacher" else workflow["model"]}
    expected_curve, expected_weights = _train(workflow, tmp_path / "cpu", settings)
    other = shutil.copytree(tmp_path / "cpu", tmp_path / "other", ignore=shutil.ignore_patterns("runs", "train-*"))
    curve, weights = stand_in(_train, workflow, other, settings | {"precision": precision}, 3)
    assert curve == pytest.approx(expected_curve, rel=TOLERANCE[precision] / 10)
    # In bf16, a gradient near zero may change its sign, and Adam takes a whole step either way.
    assert np.quantile(np.abs(weights - expected_weights), 1 if precision == "fp32" else 0.999) < TOLERANCE[precision]


def _read(workflow, outputs, precision):
    settings = {"init.method": "retok", "train.tokens": 64, "train.read_tokens": 256, "precision": precision}
    tasks.run(workflow, settings=settings, outputs=outputs, until="train")
    return np.load(next(outputs.glob("store/reading-*/final.npy"))).view(np.float16).astype(np.float32)


@pytest.mark.parametrize("precision", [case("fp32"), case("bf16")])
def test_the_teacher_cache(stand_in, workflow, tmp_path, precision):
    workflow["corpus"]["train"] = str(running.write_jsonl(tmp_path / "en.jsonl", ENGLISH))
    workflow["corpus"]["retain"] = str(running.write_jsonl(tmp_path / "uk.jsonl", UKRAINIAN))
    states, expected = (
        stand_in(_read, workflow, tmp_path / "other", precision),
        _read(workflow, tmp_path / "cpu", "fp32"),
    )
    assert np.linalg.norm(states - expected) < TOLERANCE[precision] * np.linalg.norm(expected)


def _score(folder, precision):
    settings = EvalSettings(passages=2, samples=1, long_context=64)
    reader = Scorer(_load(folder, precision), load_vocabulary(folder))
    with (
        mock.patch("tokengraft.pipeline.evaluate.score._NEW_TOKENS", 4),
        mock.patch("tokengraft.pipeline.evaluate.generation._SAMPLE_TOKENS", 4),
    ):
        return score_model(reader, hold_out({"test": ENGLISH[:4]}, {}, [], 2), settings)


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        case("llama", "fp32"),
        case("bert", "bf16"),
        case("llama", "bf16"),
        *(case(architecture, "fp32") for architecture in ("bert", "roberta", "gemma2", "gpt2")),
    ],
)
def test_scores(stand_in, folder_of, architecture, precision):
    scores, expected = stand_in(_score, folder_of(architecture), precision), _score(folder_of(architecture), "fp32")
    for name in {"bits_per_byte", "echo", "name_recall", "long_context"} & set(expected):
        assert scores[name] == pytest.approx(expected[name], rel=TOLERANCE[precision])
    if architecture in architectures.CAUSAL:
        assert scores["speed"]["device"] == NAME and scores["speed"]["generation_bytes_per_second"] > 0
        assert precision == "bf16" or scores["samples"] == expected["samples"]


def _spread(folder, first, second):
    model, vocabulary = _load(folder), load_vocabulary(folder)
    if model.device.type == NAME:
        places = dict.fromkeys(first, f"{NAME}:0") | dict.fromkeys(second, f"{NAME}:1")
        dispatch_model(model, places)
    return Scorer(model, vocabulary).token_losses(np.arange(20, 40))


@pytest.mark.parametrize(
    ("architecture", "first", "second"),
    [
        ("llama", ["model.embed_tokens", "lm_head"], ["model.layers", "model.norm", "model.rotary_emb"]),
        ("roberta", ["roberta", "lm_head.decoder", "lm_head.bias"], ["lm_head.dense", "lm_head.layer_norm"]),
    ],
    ids=["causal", "masked"],
)
def test_a_model_spread_over_two_devices_is_scored(stand_in, folder_of, architecture, first, second):
    args = folder_of(architecture), first, second
    assert stand_in(_spread, *args) == pytest.approx(_spread(*args), rel=1e-3)


def _prompted(folder):
    model, vocabulary = _load(folder), load_vocabulary(folder)
    return generate_documents(model, vocabulary, 64, 0), repeat_probability(model, vocabulary, range(300, 320))


def test_generated_text_and_the_audits_prompts(stand_in, source_folder):
    (texts, chances), (expected_texts, expected_chances) = stand_in(_prompted, source_folder), _prompted(source_folder)
    assert texts == expected_texts and chances == pytest.approx(expected_chances, rel=1e-3)


def _whole_run(workflow, outputs):
    return tasks.run(workflow, outputs=outputs)["metrics"]


def test_a_whole_run(stand_in, workflow, tmp_path):
    metrics, expected = stand_in(_whole_run, workflow, tmp_path / "other"), _whole_run(workflow, tmp_path / "cpu")
    for name in ("source", "init", "trained"):
        assert metrics[name]["bits_per_byte"] == pytest.approx(expected[name]["bits_per_byte"], rel=5e-3)


@pytest.fixture
def two_gpus(monkeypatch):
    """As PyTorch would report them. Their memory is taken until its cache is emptied."""
    emptied = mock.Mock()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "empty_cache", emptied)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80e9 if emptied.called else 1e9, 80e9))


def test_a_gpu_that_is_not_there_is_refused(two_gpus):
    assert Runtime.choose("cuda:1", "fp32").device.index == 1
    with pytest.raises(InputError, match="no cuda:2 among the 2 GPUs"):
        Runtime.choose("cuda:2", "fp32")


def test_a_gpu_does_without_cudnn_attention(two_gpus):
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        Runtime.choose("cpu", "fp32")
        assert torch.backends.cuda.cudnn_sdp_enabled()
        Runtime.choose("auto", "fp32")
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_cached_memory_does_not_spread_a_model(two_gpus, tmp_path):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)  # 7B
    assert device_map(tmp_path, Runtime.choose("cuda", "bf16")) == {"": torch.device("cuda")}


def test_tf32_ends_with_the_training(two_gpus):
    with pytest.raises(KeyboardInterrupt), fast_matmul(Runtime.choose("cuda", "bf16")):
        assert torch.get_float32_matmul_precision() == "high"
        raise KeyboardInterrupt
    assert torch.get_float32_matmul_precision() == "highest"


def spec_for_two(device, folder):
    values = {"mode": "replace", "retain_share": 0, "device": device, "precision": "auto", "seed": 0}
    folders = dict.fromkeys(("start", "source", "tokens", "out", "checkpoints", "tracker_folder"), folder)
    return TrainingSpec(settings={"processes": 2}, **values, **folders)


@pytest.mark.parametrize("is_rank", [False, True])
def test_cached_memory_is_freed_for_the_ranks(two_gpus, tmp_path, monkeypatch, is_rank):
    if is_rank:
        monkeypatch.setenv("LOCAL_RANK", "0")
    starter = "launch.train" if is_rank else "launch._torchrun"
    monkeypatch.setattr(f"tokengraft.pipeline.train.{starter}", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        launch.launch_training(spec_for_two("cuda", tmp_path))
    assert torch.cuda.mem_get_info()[0] == 80e9


@pytest.mark.parametrize(("device", "workers", "words"), [("mps", 1, "together on mps"), ("cuda", 2, "gets one GPU")])
def test_processes_that_cannot_train_together_are_refused(
    two_gpus, workflow, tmp_path, monkeypatch, device, workers, words
):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(InputError, match=words):
        tasks.run(workflow, settings={"device": device, "train.processes": 2}, outputs=tmp_path / "o", workers=workers)
