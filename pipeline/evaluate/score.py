"""Everything that is measured of one model, and the models' scores side by side as `Metrics`.

A model's own scores also hold what a comparison needs: each passage's cost, or a task model's answers.
"""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch

from tokengraft.pipeline.config.stages import EvalSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.data.bigrams import bigram_nats
from tokengraft.pipeline.data.token_files import sentences_in, spread_sentences
from tokengraft.pipeline.evaluate.agreement import agreement, moved_most
from tokengraft.pipeline.evaluate.generation import greedy_samples
from tokengraft.pipeline.evaluate.intervals import Costs
from tokengraft.pipeline.evaluate.metrics import Figures, Metrics, quality_lost
from tokengraft.pipeline.evaluate.passages import PASSAGE_BYTES, HeldOut, choose_passages, halves
from tokengraft.pipeline.evaluate.scorer import (
    ECHO_BYTES,
    RECALL_BYTES,
    Scorer,
    answering,
    context_gain,
    echo,
    long_context,
    name_recall,
)
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.model.adapters.seq2seq import Seq2Seq
from tokengraft.pipeline.model.adapters.task import Input, TaskAdapter, by_length, query_from
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts, track
from tokengraft.pipeline.tokenizer.prune import Prior
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, count_lossy
from tokengraft.pipeline.vocab.shared import encode_after
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_PROMPT_BYTES, _NEW_TOKENS = 500, 12
_GENERATION_BYTES = 2000
"""Generating a few texts takes about as long as scoring this much."""
_FEWEST_QUIZZED = 10
_SENTENCES_PER_PASSAGE = 8
_PROBES = 1024
_CHANGED_ANSWERS = 6


def score_model(
    scorer: Scorer, text: HeldOut, settings: EvalSettings, brief: bool = False, is_source: bool = False
) -> Json:
    """Of a language model. One that training has yet to improve is scored in `brief`: nothing is checked of it."""
    passages, spare, generates = text.test.first, text.test.spare, scorer.adapter.generates
    others = {"retain": text.retain and text.retain.first}
    if not brief:
        others["inside"] = text.test.inside
    others |= {f"languages.{name}": own.first for name, own in text.languages.items()}

    def aside(name: str, own: list[str]) -> Json:
        return {name: {key: value for key, value in score_passages(scorer, own).items() if key != "token_costs"}}

    def recall() -> Json:
        mentioned, unmentioned = name_recall(scorer, passages[::6])
        return mentioned.summary("name_recall") | unmentioned.summary("name_unseen")

    def size(texts: Sequence[str], most: int = PASSAGE_BYTES) -> int:
        return sum(min(most, len(one.encode())) for one in texts)

    # Each with the bytes that it reads, for the progress bar.
    work: list[tuple[int, Callable[[], Json]]] = [(size(passages), partial(score_passages, scorer, passages))]
    work += [(size(own), partial(aside, name, own)) for name, own in others.items() if own]
    if generates:
        work.append((2 * size(passages[::3], ECHO_BYTES), lambda: echo(scorer, passages[::3]).summary("echo")))
    if generates and not brief:
        quizzed = spare[: max(_FEWEST_QUIZZED, settings.passages)] if isinstance(settings.passages, int) else spare
        work += [
            (size(quizzed), partial(_score_answers, scorer, quizzed, is_source)),
            (size(passages[::4]), lambda: context_gain(scorer, passages[::4]).summary("context_gain")),
            (2 * size(passages[::6], RECALL_BYTES), recall),
            (_GENERATION_BYTES, lambda: {"samples": greedy_samples(scorer, passages, settings.samples)}),
            (_GENERATION_BYTES, lambda: {"speed": _speed(scorer, passages, scores["bytes_per_token"])}),
        ]
        if tokens := settings.long_context:
            work.append((16 * tokens, lambda: {"long_context": long_context(scorer, spare, passages, tokens)}))
    scores: Json = {"parameters": scorer.model.num_parameters(), "retain": None}
    for part, (_, measure) in zip(parts(*(cost for cost, _ in work)), work, strict=True):
        with part:
            scores |= measure()
    return _with_languages_nested(scores) | ({"read_only": bool(scorer.unmerge)} if generates else {"masked": True})


def score_passages(scorer: Scorer, passages: Sequence[str]) -> Json:
    """`costs` is by passage; `token_costs` by token, for the tokens that occur."""
    vocabulary, whole = scorer.vocabulary, scorer.vocabulary.encode(passages)
    if scorer.unmerge:  # as it is used: a merged prompt, and a continuation in the tokens that it writes
        prompts, scored = zip(*map(halves, passages), strict=True)
        given = vocabulary.encode(prompts)
        encoded = [encode_after(scorer.unmerge.source, *pair)[1] for pair in zip(prompts, scored, strict=True)]
    else:
        given, encoded, scored = [ids[:0] for ids in whole], whole, tuple(passages)
    losses = scorer.losses_after(list(zip(given, encoded, strict=True)), "scoring")
    costs = Costs.of([float(part.sum()) for part in losses], scored)
    if not math.isfinite(sum(costs.nats)):
        raise FloatingPointError("The model's scores are not finite; check its weights, or set precision to fp32.")
    ids, places, counts = np.unique(np.concatenate(encoded), return_inverse=True, return_counts=True)
    if lossy := count_lossy(vocabulary, passages):
        log.warning(
            "A tokenizer changes or drops text in %d of %d passages, which flatters its score.", lossy, len(passages)
        )
    by_token = np.bincount(places, np.concatenate(losses)).round(4)
    return {
        **_per_byte_and_token(costs, len(places)),
        **about_text(vocabulary, passages),
        "bytes": sum(costs.bytes),
        "lossy_passages": lossy,
        "costs": asdict(costs),
        "token_costs": {"ids": ids.tolist(), "counts": counts.tolist(), "nats": by_token.tolist()},
    }


def score_task(
    task: TaskAdapter, folder: Path, test: Sequence[str], others: Mapping[str, Sequence[str]], settings: EvalSettings
) -> Json:
    """Of a task model. `others` is further test text by its dotted key: `retain`, `beyond` or `languages.NAME`."""
    task.answer_all(task.inputs(spread_sentences(test, 2)), "warming up")
    scores = _answer(task, test, settings) | {"parameters": task.model.num_parameters(), "retain": None, "beyond": None}
    scores["file_bytes"] = sum(path.stat().st_size for path in listed_files(folder))
    scores |= {name: _answer(task, texts, settings) for name, texts in others.items() if texts}
    return _with_languages_nested(scores)


def beyond_corpus(source: Vocabulary, train: Sequence[str], test: Sequence[str]) -> list[str]:
    """Inputs from beyond the corpus's domain, whose blind spots the test text shares.

    Each is as short as a query: a few words of test text, then a token drawn from the language at large.
    """
    phrases = list(map(query_from, spread_sentences(test, _PROBES)))
    probabilities = Prior(source).language(np.bincount(source.stream(train), minlength=len(source)))
    drawn = np.random.default_rng(0).choice(len(source), len(phrases), p=probabilities)
    return [phrase + (source.texts[i] or "") for phrase, i in zip(phrases, drawn, strict=True)]


def bigram_costs(vocabulary: Vocabulary, train: Sequence[str], passages: Sequence[str]) -> Costs:
    """The floor: a model that does not beat a bigram table of the training text has kept little."""
    return Costs.of(bigram_nats(vocabulary, train, passages), passages)


def compare_scores(
    scores: dict[str, Json],
    target: Vocabulary,
    texts: CorpusSample,
    held_out: HeldOut,
    max_loss: float | None,
    validation: float | None,
) -> Json:
    """`scores` is by model. `validation` is the loss on that text, if it was measured."""

    def difference(own: Json, source: Json) -> Figures:
        change = Costs(**own["costs"]).minus(Costs(**source["costs"])).summary("change")
        if "answer_costs" in own:
            change |= Costs(**own["answer_costs"]).minus(Costs(**source["answer_costs"])).summary("answering_change")
        return change | {"perplexity_ratio": round(own["perplexity"] / source["perplexity"], 3)}

    metrics = {name: _against(own, scores["source"], difference) for name, own in scores.items()}
    metrics["bigram"] = bigram_costs(target, texts.train, held_out.test.first).summary("bits_per_byte")
    if held_out.retain:
        metrics["bigram"]["retain"] = bigram_costs(target, texts.retain, held_out.retain.first).summary("bits_per_byte")
    if max_loss is not None:
        losses = {"test": quality_lost(cast(Metrics, metrics))} | (
            {} if validation is None else {"validation": validation}
        )
        metrics["budget"] = {"max_loss": max_loss, "kept": max(losses.values()) <= max_loss}
        metrics["budget"] |= {split: round(loss, 4) for split, loss in losses.items()}
    return metrics


def compare_tasks(kind: str, scores: dict[str, Json]) -> Json:
    """`scores` is by model."""

    def difference(own: Json, source: Json) -> Figures:
        return {"agreement": agreement(kind, own["answers"], source["answers"])}

    metrics: Json = {"kind": kind} | {name: _against(own, scores["source"], difference) for name, own in scores.items()}
    if kind in ("embedding", "reranker"):
        metrics["moved_inputs"] = moved_most(kind, scores["source"], scores["trained"], _CHANGED_ANSWERS)
    else:
        rows = zip(scores["source"]["inputs"], scores["source"]["answers"], scores["trained"]["answers"], strict=True)
        changed = [{"input": asked, "source": old, "trained": new} for asked, old, new in rows if old != new]
        metrics["changed_answers"] = changed[:: len(changed) // _CHANGED_ANSWERS + 1]
    return metrics


def _score_answers(scorer: Scorer, passages: Sequence[str], is_source: bool) -> Json:
    """Of the source, also what the passages save it, which says whether it can do the task at all."""
    costs = answering(scorer, passages)
    scores = costs.summary("answering") | {"answer_costs": asdict(costs)}
    if is_source:
        guessed = answering(scorer, passages[:_FEWEST_QUIZZED], withheld=True)
        scores |= guessed.minus(Costs(costs.nats[: len(guessed.nats)], guessed.bytes)).summary("answering_gain")
    return scores


def _against(own: Json, source: Json, difference: Callable[[Json, Json], Figures]) -> Json:
    """On every text, with the difference from the source in the place of what it was worked out from."""
    compared = {key: value for key, value in own.items() if key not in ("costs", "answer_costs", "inputs", "answers")}
    for key in filter(own.get, ("inside", "retain", "beyond")):
        compared[key] = _against(own[key], source[key], difference)
    if languages := own.get("languages"):
        compared["languages"] = {
            name: _against(part, source["languages"][name], difference) for name, part in languages.items()
        }
    return compared | difference(own, source)


def _with_languages_nested(scores: Json) -> Json:
    names = [key for key in scores if key.startswith("languages.")]
    languages = {key.removeprefix("languages."): scores.pop(key) for key in names}
    return scores | ({"languages": languages} if languages else {})


def _per_byte_and_token(costs: Costs, tokens: int) -> Figures:
    perplexity = math.exp(min(sum(costs.nats) / max(1, tokens), 700))
    return costs.summary("bits_per_byte") | {"perplexity": round(perplexity, 2)}


def about_text(vocabulary: Vocabulary, texts: Sequence[str]) -> Json:
    digest = hashlib.sha256(json.dumps(list(texts)).encode()).hexdigest()
    return {"bytes_per_token": round(bytes_per_token(vocabulary, texts), 3), "text_sha256": digest}


def _speed(scorer: Scorer, passages: Sequence[str], token_bytes: float) -> Figures:
    """Bytes a second at batch size 1, each the best of a few timings.

    Tokens count at the test text's bytes per token, so that a model stuck on one long word does not look fast.
    """
    model, vocabulary = scorer.model, scorer.vocabulary

    def seconds(ids: list[int], tokens: int) -> float:
        prompt, began = torch.tensor([ids], device=model.device), time.perf_counter()
        greedy = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
        # Reading the ids waits for the device.
        model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=vocabulary.end, **greedy).tolist()
        return time.perf_counter() - began

    room = max(1, scorer.window - _NEW_TOKENS - 1)
    prompts = [
        [vocabulary.start, *ids[:room]] for ids in vocabulary.encode(choose_passages(passages, 2, _PROMPT_BYTES))
    ]
    prefill = max(len(prompt) / seconds(prompt, 1) for prompt in prompts)
    decode = max(_NEW_TOKENS / seconds(prompt[:2], _NEW_TOKENS) for prompt in prompts)
    ids = scorer.encode(*passages)
    generated_token_bytes = token_bytes * len(ids) / max(1, len(scorer.as_generated(ids)))
    return {
        "prefill_bytes_per_second": round(prefill * token_bytes),
        "generation_bytes_per_second": round(decode * generated_token_bytes, 1),
        "device": timing_device(model.device),
    }


def timing_device(device: torch.device) -> str:
    """Scores are cached, so two speeds compare only if this is the same for both."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


def _answer(task: TaskAdapter, documents: Sequence[str], settings: EvalSettings) -> Json:
    if isinstance(settings.passages, int):
        sentences = spread_sentences(documents, _SENTENCES_PER_PASSAGE * settings.passages)
    else:
        sentences = list(sentences_in(documents))
    inputs, began = task.inputs(sentences), time.perf_counter()
    answers = task.answer_all(inputs, "answering")
    rate = len(inputs) / (time.perf_counter() - began)
    return {
        **(
            _score_decoder(task, sentences)
            if isinstance(task, Seq2Seq)
            else {"bits_per_byte": None, "perplexity": None}
        ),
        **about_text(task.vocabulary, sentences),
        "bytes": sum(len(text.encode()) for text in sentences),
        "speed": {"inputs_per_second": round(rate, 1), "device": timing_device(task.model.device)},
        "inputs": [list(filter(None, one[:2])) for one in inputs],
        "answers": answers,
    }


@torch.no_grad()
def _score_decoder(task: Seq2Seq, sentences: Sequence[str]) -> Figures:
    """Of each sentence, when the encoder has read the one before it."""
    inputs = [Input(before, reply=text) for before, text in zip([sentences[-1], *sentences], sentences, strict=False)]
    nats, tokens = [0.0] * len(inputs), 0
    for places in track(by_length(inputs), "scoring"):
        reply = task.encode([Input(sentences[i]) for i in places])
        log_probabilities = task.log_probabilities(task.decode(task.encode([inputs[i] for i in places]), reply), reply)
        tokens += int(reply.mask.sum())
        for i, total in zip(places, log_probabilities.sum(1).tolist(), strict=True):
            nats[i] = -total
    return _per_byte_and_token(Costs.of(nats, sentences), tokens)
