"""Bytes per token against the vocabulary's size."""

import numpy as np

from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.vocabulary import Vocabulary
from tokengraft.tasks.report.token_usage import TokenUsage

_PASSAGES = 100
_POINTS = 40


def compression_curve(usage: TokenUsage) -> Json:
    """The curve that chose an automatic size; for a given size, what fewer merges would have made of held-out text."""
    record, target = usage.record, usage.target
    if stored := record.read("tokenizer", "curve.json"):
        points = [(point["vocab_size"], point["bytes_per_token"]) for point in stored["points"]]
        source = record.read("tokenizer")["source"]["bytes_per_token"]
        return {"points": points, "chosen": stored["chosen"], "source": source, "automatic": True}
    passages = choose_passages(usage.test, _PASSAGES)
    size, counts = sum(len(text.encode()) for text in passages), usage.count(passages)
    savings = merge_savings(target, counts)
    if record.workflow.tokenizer.mode == "extend":
        savings = savings[max(0, len(savings) - int(usage.is_new.sum())) :]
    if not (len(savings) and counts.sum()):
        return {}
    sizes = np.unique(np.geomspace(len(target) - len(savings), len(target), _POINTS).round().astype(int))
    tokens = counts.sum() + np.append(0, savings[::-1].cumsum())[len(target) - sizes]
    return {
        "points": list(zip(sizes.tolist(), (size / tokens).tolist(), strict=True)),
        "chosen": len(target),
        "source": size / max(1, sum(map(len, usage.source.encode(passages)))) if usage.source else None,
        "automatic": False,
    }


def merge_savings(vocabulary: Vocabulary, counts: np.ndarray) -> np.ndarray:
    """The tokens that each merge saved, in the merges' order, on a text with these counts. Empty unless it is BPE.

    Of several merges that make one token, the first gets the credit.
    """
    model = vocabulary.definition["model"]
    prefix = model.get("continuing_subword_prefix") or ""
    parts: dict[str, tuple[str, str]] = {}
    for left, right in model.get("merges", []):
        parts.setdefault(left + right.removeprefix(prefix), (left, right))
    made = dict.fromkeys(parts, 0)
    # Each use of a token is also a use of the merges that made its halves.
    waiting = [(vocabulary.names[i], int(counts[i])) for i in np.flatnonzero(counts)]
    while waiting:
        name, count = waiting.pop()
        if name in parts:
            made[name] += count
            waiting += [(half, count) for half in parts[name] if half != name]
    return np.fromiter(made.values(), np.int64, len(made))
