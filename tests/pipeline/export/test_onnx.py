"""ONNX exports, run as their users run them: with the stock tokenizer and ONNX Runtime."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import running
import task_models
import tiny
import torch
from onnx import TensorProto, helper, numpy_helper
from running import invoke, invoke_json
from tokenizers import pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.export import onnx as exporter
from tokengraft.pipeline.export.card import CardFacts
from tokengraft.pipeline.export.onnx_int8 import quantize_graph
from tokengraft.pipeline.export.transformers_js import keep_token_types
from tokengraft.pipeline.system.errors import InputError

KNOWN = tiny.documents(tiny.ENGLISH, 30)
TEXTS = ["a", "the teacher paints a green tree", KNOWN[0][:70], "my sister"]


def in_onnx(folder, *texts, file="model.onnx"):
    session = onnxruntime.InferenceSession(folder / "onnx" / file)
    encoded = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, truncation=True, return_tensors="np")
    names = [one.name for one in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(encoded)), strict=True)), encoded


def in_torch(model, encoded):
    with torch.no_grad():
        return model(**{name: torch.tensor(one) for name, one in encoded.items()})


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Holds `small`, a pruned sentence encoder with a dense layer."""
    folder = tmp_path_factory.mktemp("onnx")
    source = task_models.save_sentence_encoder(folder / "source", KNOWN)
    workflow = {
        "model": str(source),
        "corpus": {"train": str(running.write_jsonl(folder / "corpus.jsonl", KNOWN))},
        "tokenizer": {"mode": "prune", "vocab_size": len(AutoTokenizer.from_pretrained(source)) - 10},
        "train": {"tokens": 0},
        "export": ["onnx"],
        "device": "cpu",
    }
    tasks.run(workflow, name="small", outputs=folder / "outputs", until="train")
    return folder / "outputs"


@pytest.mark.parametrize(
    ("flags", "least"), [(("--quantize", "int8"), 0.99), pytest.param((), 0.99999, marks=pytest.mark.slow)]
)
def test_a_sentence_encoders_graph_gives_the_vectors_of_sentence_transformers(outputs, tmp_path, flags, least):
    from sentence_transformers import SentenceTransformer

    report = invoke_json("export", "small", out := tmp_path / "out", "--format", "onnx", *flags, "--outputs", outputs)
    found, _ = in_onnx(out, TEXTS, file="model_quantized.onnx" if flags else "model.onnx")
    wanted = SentenceTransformer(str(out), device="cpu").encode(TEXTS)
    assert (found["sentence_embedding"] * wanted).sum(1).min() > least and found["last_hidden_state"].shape[2] == 32
    sizes, lengths = map(set, zip(*report["onnx"]["shapes"], strict=True))
    assert len(sizes) >= 3 and len(lengths) >= 3 and max(lengths) == 48 and 1 in sizes

    stored = onnx.load(out / "onnx/model.onnx").graph.initializer
    matrices = {one.data_type for one in stored if np.prod(one.dims) >= 32 * 32}
    assert matrices == {TensorProto.INT8 if flags else TensorProto.FLOAT}
    written = (out / "onnx/model.onnx").read_bytes() + (out / "README.md").read_bytes()
    assert b"sentence_embedding`" in written
    assert not [path for path in (sys.prefix, str(outputs), ".py") if path.encode() in written]


def with_token_types(tokenizer):
    markers = [(name, tokenizer.convert_tokens_to_ids(name)) for name in ("[CLS]", "[SEP]")]
    frames = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(*frames, markers)
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = [
        *tokenizer.model_input_names,
        "token_type_ids",
    ]
    return tokenizer


@pytest.mark.parametrize("is_berts", [True, False])
def test_berts_class_is_declared_for_transformers_js_only_where_it_changes_no_id(is_berts, tmp_path):
    tokenizer = with_token_types(task_models.build("reranker", KNOWN)[0])
    if not is_berts:
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert keep_token_types(tiny.save(tmp_path, tokenizer)) == is_berts
    loaded, pair = AutoTokenizer.from_pretrained(tmp_path), ("The tree, Ä", "a dog.")
    assert type(loaded).__name__.startswith("Bert") == is_berts and dict(loaded(*pair)) == dict(tokenizer(*pair))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reranker", "classifier", "tagger", "spans"])
def test_each_head_gives_its_logits_for_pairs(name, tmp_path):
    tokenizer, model = task_models.build(name, KNOWN)
    source = tiny.save(tmp_path / "source", with_token_types(tokenizer) if name == "reranker" else tokenizer, model)
    exporter.export_onnx(source, out := tmp_path / "out", CardFacts("source"))
    found, encoded = in_onnx(out, TEXTS[::-1], TEXTS)
    wanted = in_torch(model, encoded)
    assert list(found) == list(wanted) and ("token_type_ids" in encoded) == (name == "reranker")
    for output, values in found.items():
        np.testing.assert_allclose(values, wanted[output], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("albert", {"embedding_size": 32}),
        ("mpnet", {}),
        ("modernbert", {"local_attention": 16}),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 16}),
    ],
)
def test_other_architectures_are_quantized_whole_with_their_weights_apart(architecture, config, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_LARGEST_FILE", 0)
    tokenizer, _ = task_models.build("classifier", KNOWN)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    model = AutoModel.from_config(
        AutoConfig.for_model(architecture, **sizes, **ids, **config, vocab_size=len(tokenizer))
    )
    source = tiny.save(tmp_path / "source", tokenizer, model.eval())
    exporter.export_onnx(source, out := tmp_path / "out", CardFacts("source"), "int8")
    found, encoded = in_onnx(out, TEXTS)
    is_read = encoded["attention_mask"] > 0
    wanted = in_torch(model, encoded).last_hidden_state.numpy()
    np.testing.assert_allclose(found["last_hidden_state"][is_read], wanted[is_read], atol=0.1)
    stored = onnx.load(out / "onnx/model.onnx").graph.initializer
    assert not [
        one.name for one in stored if one.data_type == TensorProto.FLOAT and sorted([1, 1, *one.dims])[-2] >= 32
    ]
    assert (out / "onnx/model.onnx_data").exists() and "use_external_data_format" in (out / "README.md").read_text()


def test_in_int8_a_tokens_outlier_costs_no_other_token_its_precision():
    draw = np.random.default_rng(0)
    table, matrix = draw.normal(size=(9, 64)).astype(np.float32), draw.normal(size=(64, 16)).astype(np.float32)
    table[0], table[1], matrix[:, 0] = 1000 * table[0], 0, 1000 * matrix[:, 0]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["rows"]), helper.make_node("MatMul", ["rows", "matrix"], ["y"])],
        "graph",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, [1, None])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, None, 16])],
        [numpy_helper.from_array(table, "table"), numpy_helper.from_array(matrix, "matrix")],
    )
    quantize_graph(graph)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    together, alone = (session.run(None, {"ids": np.array([ids])})[0][0] for ids in (range(9), [5]))
    np.testing.assert_allclose(together[1:, 1:], (table @ matrix)[1:, 1:], atol=0.4)  # of values around 8
    np.testing.assert_allclose(together[5], alone[0], rtol=1e-6)
    assert {"table", "matrix"}.isdisjoint(one.name for one in graph.initializer)


@pytest.mark.slow
def test_a_graph_that_computes_something_else_is_refused_and_leaves_nothing(outputs, tmp_path, monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.export.onnx_int8._LARGEST_WEIGHT", 1)
    (out := tmp_path / "out").mkdir()
    flags = ("--format", "onnx", "--quantize", "int8", "--outputs", outputs)
    assert "export it without --quantize" in invoke_json("export", "small", out, *flags, status=2)["error"]
    assert list(tmp_path.rglob("*")) == [out]
    invoke_json("export", "small", out, "--outputs", outputs)


@pytest.mark.slow
def test_a_model_that_cannot_be_traced_is_refused_in_one_line(tmp_path, monkeypatch, capfd):
    def branching(self, states):
        return self.dense(states) if states.sum() > 0 else -self.dense(states)

    monkeypatch.setattr("transformers.models.bert.modeling_bert.BertIntermediate.forward", branching)
    source = task_models.save(tmp_path / "source", "reranker", KNOWN)
    with pytest.raises(InputError, match=r"cannot convert a BertForSequenceClassification to ONNX \(.*data-dependent"):
        exporter.export_onnx(source, tmp_path / "out", CardFacts("source"))
    assert "def forward" not in "".join(capfd.readouterr())


def test_a_model_that_generates_is_refused_before_a_run_and_after_one(finished_outputs, workflow, tmp_path):
    result = invoke("export", "first", tmp_path / "out", "--format", "onnx", "--outputs", finished_outputs)
    assert result.exit_code == 2 and "generates text" in " ".join(result.stderr.split())
    with pytest.raises(InputError, match="this model generates text"):
        tasks.run(workflow | {"export": ["onnx"]}, outputs=tmp_path / "o")
    assert not (tmp_path / "out").exists() and not (tmp_path / "o/store").exists()
