"""Everything that is measured of one task model. Its answers are kept, to be set against another's."""

import hashlib
import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from tokengraft.pipeline.config.eval import EvalSettings
from tokengraft.pipeline.data.sentences import sentences_in, spread_sentences
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.speed import hardware_of
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.model.batch import Input
from tokengraft.pipeline.model.kinds.seq2seq import Seq2Seq
from tokengraft.pipeline.model.kinds.task import Task, by_length
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token

_SENTENCES_PER_PASSAGE = 8


def score_task(
    task: Task, folder: Path, test: Sequence[str], others: Mapping[str, Sequence[str]], settings: EvalSettings
) -> Json:
    """`others` is further test text by name: the retained text, each language's, and probes beyond the corpus."""
    task.answer_all(task.inputs(spread_sentences(test, 2)), "warming up")
    scores = _answer(task, test, settings) | {
        "parameters": task.model.num_parameters(),
        "file_bytes": sum(path.stat().st_size for path in listed_files(folder)),
    }
    return scores | {"others": {name: _answer(task, texts, settings) for name, texts in others.items() if texts}}


def _answer(task: Task, documents: Sequence[str], settings: EvalSettings) -> Json:
    if isinstance(settings.passages, int):
        sentences = spread_sentences(documents, _SENTENCES_PER_PASSAGE * settings.passages)
    else:
        sentences = list(sentences_in(documents))
    inputs, began = task.inputs(sentences), time.perf_counter()
    answers = task.answer_all(inputs, "answering")
    seconds, size = time.perf_counter() - began, sum(len(text.encode()) for text in sentences)
    speed = {"inputs_per_second": round(len(inputs) / seconds, 1), "device": hardware_of(task.model.device)}
    scores = {
        "bits_per_byte": None,
        "perplexity": None,
        "bytes_per_token": round(bytes_per_token(task.vocabulary, sentences), 3),
        "bytes": size,
        "text_sha256": hashlib.sha256(json.dumps(sentences).encode()).hexdigest(),
        "speed": speed,
        "inputs": [list(filter(None, one[:2])) for one in inputs],
        "answers": answers,
    }
    return scores | (_decoder_scores(task, sentences) if isinstance(task, Seq2Seq) else {})


@torch.no_grad()
def _decoder_scores(task: Seq2Seq, sentences: Sequence[str]) -> Json:
    """Of each sentence, when the encoder has read the one before it."""
    inputs = [Input(before, reply=text) for before, text in zip([sentences[-1], *sentences], sentences, strict=False)]
    nats, tokens = [0.0] * len(inputs), 0
    for places in track(by_length(inputs), "scoring"):
        reply = task.batch([Input(sentences[i]) for i in places])
        chances = task.chances(task.decode(task.batch([inputs[i] for i in places]), reply), reply)
        tokens += int(reply.mask.sum())
        for i, total in zip(places, chances.sum(1).tolist(), strict=True):
            nats[i] = -total
    costs = Costs(nats, [len(text.encode()) for text in sentences])
    return costs.summary("bits_per_byte") | {"perplexity": round(math.exp(min(sum(nats) / tokens, 700)), 2)}
