"""A translation model's scores: chrF in each direction, and how much of each language it reads as unknown."""

import math
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from sacrebleu.metrics import CHRF

from tokengraft.pipeline.evaluate.intervals import Costs, bootstrap
from tokengraft.pipeline.evaluate.metrics import Figures
from tokengraft.pipeline.evaluate.score import about_text, timing_device
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.model.adapters.translator import Translator
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.statistics import size_in_bytes, unknown_share
from tokengraft.pipeline.vocab.languages import Direction, Languages, Table

_SCORED_AT_ONCE = 16
_MOST_UNKNOWN_TO_SCORE = 0.01
"""An unknown token costs a model nothing for the text that it hides."""
_SHOWN = 2


def chrf(outputs: Sequence[str], references: Sequence[str]) -> Figures:
    """sacreBLEU's, with its defaults. Its own interval would count every resample's n-grams again."""
    metric = CHRF()
    counts = np.array(metric._extract_corpus_statistics(outputs, [references]))

    def scores(picks: np.ndarray) -> np.ndarray:
        return np.array([metric._compute_score_from_stats(counts[pick].sum(0).tolist()).score for pick in picks])

    return bootstrap("chrf", scores, len(counts))


def with_generated(translator: Translator, languages: Languages, table: Table, start: str) -> Table:
    """With this model's translations of the column `start`, into each of its languages that the table lacks."""
    ways = [one for one in languages.directions if one.source == start and one.target not in table]
    return table | {way.target: translator.translate(way, table[start]) for way in ways}


def score_translator(
    translator: Translator, folder: Path, languages: Languages, table: Table, generated: Collection[str], brief: bool
) -> Json:
    """The columns that are `generated` are the source's translations. In `brief` nothing is translated."""
    own, ways = languages.own, languages.within(table)
    sides = {name: languages.side(translator.vocabulary, name) for name in table}
    unknown = {name: round(unknown_share(sides[name], texts), 5) for name, texts in table.items()}
    main = next((way for way in ways if way.target == own), ways[0])
    scores: Json = {
        "bits_per_byte": None,
        **({} if unknown[main.target] > _MOST_UNKNOWN_TO_SCORE else _likelihood(translator, main, table)),
        **about_text(sides[own], table[own]),
        "new_language": own if languages.adds else None,
        "bytes": size_in_bytes(table[own]),
        "parameters": translator.model.num_parameters(),
        "file_bytes": sum(path.stat().st_size for path in listed_files(folder)),
        "unknown": {name: {"unknown_share": share} for name, share in unknown.items()},
    }
    if brief:
        return scores
    began = time.perf_counter()
    outputs = {way: translator.translate(way, table[way.source]) for way in ways}
    rate = sum(map(len, outputs.values())) / (time.perf_counter() - began)
    directions = {way.name: _score_direction(way, outputs.get(way), table, generated) for way in languages.directions}
    return scores | {
        "chrf": round(np.mean([directions[way.name]["chrf"] for way in ways if own in (way.source, way.target)]), 4),
        "directions": directions,
        "speed": {"inputs_per_second": round(rate, 1), "device": timing_device(translator.model.device)},
        "outputs": {way.name: texts for way, texts in outputs.items()},
        "inputs": {way.name: table[way.source] for way in ways},
    }


def compare_translators(scores: dict[str, Json]) -> Json:
    """`scores` is by model."""
    metrics = {name: {k: v for k, v in own.items() if k not in ("inputs", "outputs")} for name, own in scores.items()}
    changed = []
    for name, inputs in scores["source"]["inputs"].items():
        rows = zip(inputs, scores["source"]["outputs"][name], scores["trained"]["outputs"][name], strict=True)
        own = [{"direction": name, "input": [a], "source": old, "trained": new} for a, old, new in rows if old != new]
        changed += own[:: len(own) // _SHOWN + 1]
    return {"kind": "translation", **metrics, "changed_answers": changed}


def _score_direction(way: Direction, outputs: list[str] | None, table: Table, generated: Collection[str]) -> Figures:
    about = {"is_new": way.is_new, "has_references": way.target not in generated}
    if outputs is None:
        return about | {"chrf": None}
    references = table[way.target]
    figures = about | chrf(outputs, references)
    # Any text of a language shares many characters with any other.
    others = references[len(references) // 2 :] + references[: len(references) // 2]
    return figures | ({"chance_chrf": round(CHRF().corpus_score(others, [references]).score, 4)} if way.is_new else {})


@torch.no_grad()
def _likelihood(translator: Translator, way: Direction, table: Table) -> Figures:
    examples = sorted(translator.examples(way, table[way.source], table[way.target]), key=lambda one: one.tokens)
    batches = (examples[i : i + _SCORED_AT_ONCE] for i in range(0, len(examples), _SCORED_AT_ONCE))
    nats = torch.cat([translator.nats(batch).sum(1) for batch in batches]).tolist()
    if not math.isfinite(sum(nats)):
        raise FloatingPointError("The model's scores are not finite; check its weights, or set precision to fp32.")
    return Costs(nats, [one.bytes for one in examples]).summary("bits_per_byte")
