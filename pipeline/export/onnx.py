"""The `hf` folder with onnx/model.onnx in it, which is run in ONNX Runtime and compared with the PyTorch model."""

import inspect
import logging
import math
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from io import StringIO
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.corpus.read import carrier_documents
from tokengraft.pipeline.data.token_files import spread_sentences
from tokengraft.pipeline.export.card import CardFacts, write_card
from tokengraft.pipeline.export.hf import export_hf, library_and_usage
from tokengraft.pipeline.export.onnx_int8 import quantize_graph
from tokengraft.pipeline.export.transformers_js import keep_token_types
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.model.adapters.embedding import Embedding
from tokengraft.pipeline.model.adapters.task import TaskAdapter, query_from, task_adapter
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import load_vocabulary

log = logging.getLogger(__name__)

FILE = "onnx/model.onnx"
_QUANTIZED_FILE = "onnx/model_quantized.onnx"
"""What transformers.js asks for as `q8`, and in a browser by default."""
_OPSET = 18
_LARGEST_FILE = 2_000_000_000  # protobuf holds under 2 GiB
_LEAST_COSINE = {None: 0.9999, "int8": 0.99}
_OUTPUTS = {
    "embedding": ("last_hidden_state",),
    "reranker": ("logits",),
    "classifier": ("logits",),
    "tagger": ("logits",),
    "spans": ("start_logits", "end_logits"),
}
"""By kind, under the names that Optimum and transformers.js read."""
_POOLED = "sentence_embedding"
_OTHER_KINDS = {"causal": "generates text", "masked": "fills masks", "seq2seq": "is an encoder-decoder"}
_SENTENCES = 24
_USAGE = """

`{file}` holds the model in {precision} for ONNX Runtime. It takes {inputs}, and gives {outputs}. \
sentence-transformers and Optimum find it by themselves, and transformers.js with `{{ {options} }}`. \
Any scores below are the PyTorch model's."""
_TYPES = "In transformers.js, call the tokenizer with `return_token_type_ids: true`, or a pair of texts is misread."

Feed = dict[str, Tensor]


def check_onnx(folder: Path, workflow: Workflow) -> None:
    if (kind := folder_kind(folder)) not in _OUTPUTS:
        raise InputError(
            "The format onnx takes sentence encoders, rerankers, classifiers and question answerers, but this model "
            f"{_OTHER_KINDS.get(str(kind), 'is of another kind')}; export it as hf."
        )


def export_onnx(model: Path, out: Path, facts: CardFacts, quantize: str | None = None) -> Json:
    report = export_hf(model, out, facts)
    task = task_adapter(load_model(model, Runtime.choose("cpu", "fp32")), load_vocabulary(model), model)
    graph, feeds = _Graph(task, _OUTPUTS[str(folder_kind(model))]).eval(), _feeds(task, facts.test_text())
    with torch.no_grad():
        wanted = [[output.numpy() for output in graph(**feed)] for feed in feeds]
    proto = _converted(graph, feeds[0])
    if quantize:
        quantize_graph(proto.graph)
    is_split = save_graph(proto, out / FILE)
    del proto

    cosine = _least_cosine(graph, out / FILE, feeds, wanted)
    if not cosine >= (least := _LEAST_COSINE[quantize]):
        raise InputError(
            f"In ONNX Runtime, this model's {quantize or 'fp32'} outputs have a cosine of {cosine:.5f} to PyTorch's, "
            f"where {least} passes; export it {'without --quantize' if quantize else 'as hf'}."
        )
    if quantize:
        shutil.copyfile(out / FILE, out / _QUANTIZED_FILE)
    library, usage = library_and_usage(model)
    usage += _USAGE.format(
        file=FILE,
        precision=quantize or "fp32",
        inputs=", ".join(f"`{name}`" for name in feeds[0]),
        outputs=", ".join(f"`{name}`" for name in graph.outputs),
        options=f'dtype: "{"q8" if quantize else "fp32"}"' + ", use_external_data_format: true" * is_split,
    )
    if task.has_types and not graph.head and not keep_token_types(out):
        log.warning(_TYPES)
        usage += f" {_TYPES}"
    method = facts.method | {"Least cosine of ONNX to PyTorch": f"{cosine:.5f}"}
    write_card(model, out, replace(facts, method=method), library, usage)
    shapes = [list(feed["input_ids"].shape) for feed in feeds]
    return report | {"onnx": {"cosine": round(cosine, 6), "limit": least, "shapes": shapes, "outputs": graph.outputs}}


def save_graph(proto: onnx.ModelProto, path: Path) -> bool:
    """Whether the weights needed a file of their own, which has the name that Optimum and transformers.js fetch."""
    width = onnx.helper.tensor_dtype_to_np_dtype
    is_split = (
        sum(math.prod(one.dims) * width(one.data_type).itemsize for one in proto.graph.initializer) > _LARGEST_FILE
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save_model(proto, path, save_as_external_data=is_split, location=f"{path.name}_data")
    return is_split


class _Graph(nn.Module):
    """The model with plain tensors in and out. A sentence encoder also gives its finished vector."""

    def __init__(self, task: TaskAdapter, outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.own = task.model, outputs
        self.head = task.head if isinstance(task, Embedding) else None
        # Pooling that leaves a prompt out needs its length, which only the caller knows.
        self.pools = isinstance(task, Embedding) and (task.head.includes_prompt or not any(task.prompts))
        self.outputs = [*outputs, *([_POOLED] if self.pools else [])]
        self.options = {"use_cache": False} if "use_cache" in inspect.signature(self.model.forward).parameters else {}

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> list[Tensor]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, **types, **self.options)
        outputs = [result[name] for name in self.own]
        return [*outputs, self.head(outputs[0], attention_mask)] if self.head and self.pools else outputs


def _feeds(task: TaskAdapter, documents: Sequence[str]) -> list[Feed]:
    """Batches of test text, from one word to the longest input. The graph is traced on the first."""
    sentences = spread_sentences(documents, _SENTENCES) or spread_sentences(carrier_documents(), _SENTENCES)
    sentences = list(islice(cycle(sentences), _SENTENCES))
    longest, queries = " ".join(islice(cycle(sentences), task.limit)), list(map(query_from, sentences))
    word, feeds = queries[0].partition(" ")[0], []
    for texts in (sentences[:3], [word], queries[1:2], [*sentences[3:], *queries[2:8]], [longest, queries[8]]):
        encoded = task.encode(task.inputs(texts))
        types = {"token_type_ids": encoded.types} if task.has_types else {}
        feeds.append({"input_ids": encoded.ids, "attention_mask": encoded.mask} | types)
    return feeds


def _converted(graph: _Graph, feed: Feed) -> onnx.ModelProto:
    for layer in graph.modules():
        if type(layer) is nn.Linear:
            vars(layer).pop("forward", None)  # that of `use_fast_matmul`, which cannot be traced
    axes = {0: "batch_size", 1: "sequence_length"}
    try:
        with _quietly():
            graph.model.set_attn_implementation("eager")  # SDPA becomes the same products, with a search for NaN
            program = torch.onnx.export(
                graph,
                tuple(feed.values()),
                input_names=list(feed),
                output_names=graph.outputs,
                dynamic_shapes=(axes,) * len(feed),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except RuntimeError as error:  # torch's own errors, and those of the passes that tidy the graph
        raise InputError(
            f"torch {torch.__version__} cannot convert a {type(graph.model).__name__} to ONNX "
            f"({first_line(error.__cause__ or error)}); export it as hf."
        ) from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.graph.metadata_props.clear()
    return program.model_proto


@contextmanager
def _quietly() -> Iterator[None]:
    """The converter warns of its own internals, and prints whole graphs when it fails."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _least_cosine(graph: _Graph, path: Path, feeds: list[Feed], wanted: list[list[np.ndarray]]) -> float:
    """Over each input's vector or its tokens' logits. A whole text has too few logits, so all texts' count as one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        found = [session.run(graph.outputs, {name: one.numpy() for name, one in feed.items()}) for feed in feeds]
    except Exception as error:  # its errors have no base class of their own
        raise InputError(
            f"ONNX Runtime {onnxruntime.__version__} cannot run a converted {type(graph.model).__name__} "
            f"({first_line(error)}); export it as hf."
        ) from error

    def compared(results: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        vectors, logits = [], []
        for feed, outputs in zip(feeds, results, strict=True):
            mask = feed["attention_mask"]
            for name, output in zip(graph.outputs, outputs, strict=True):
                if graph.head:  # sentence-transformers pools the tokens' states itself
                    vectors += list(output if name == _POOLED else graph.head(torch.tensor(output), mask).numpy())
                elif name == "logits" and output.ndim == 2:
                    logits.append(output.ravel())
                else:
                    vectors += [row[is_read].ravel() for row, is_read in zip(output, mask.numpy() > 0, strict=True)]
        return vectors or [np.concatenate(logits)]

    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(compared(found), compared(wanted), strict=True))
    return float(np.min([a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30) for a, b in pairs]))
