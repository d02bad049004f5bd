"""One model's audit. torch is imported only if its weights are asked for."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tokengraft.pipeline.audit.advice import recommend, try_transplants
from tokengraft.pipeline.audit.fit import measure_fit, token_premiums
from tokengraft.pipeline.audit.inventory import describe_vocabulary, listing
from tokengraft.pipeline.audit.languages import compare_languages
from tokengraft.pipeline.hub.model_config import folder_kind, is_bf16
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_MOST_VERIFIED = 256

_MOST_COMPARED = 20
"""Columns of a parallel file, whose pairs soon outnumber what anybody reads."""


def audit_model(
    folder: Path,
    texts: Sequence[str],
    parallel: Mapping[str, Sequence[str]],
    weights: bool = False,
    verify: bool = False,
    price: bool = False,
    languages: Mapping[str, Sequence[str]] | None = None,
) -> Json:
    """`languages` is the corpus by language, where it has several."""
    kind = folder_kind(folder)
    is_causal = kind == "causal"
    if verify and not is_causal:
        raise InputError(f"--verify prompts a causal model, which {folder} is not; use --weights alone.")
    vocabulary = read_vocabulary(folder)
    report = describe_vocabulary(vocabulary)
    trials = try_transplants(vocabulary, texts)
    if texts:
        report |= {"corpus": measure_fit(vocabulary, texts), "trials": trials}
    if price:
        if not (is_causal and "extend" in trials):
            raise InputError(
                "--price needs a causal model whose tokenizer can be extended, and a few pages of --corpus."
            )
        from tokengraft.pipeline.audit.price import price_extension

        report["prices"] = price_extension(folder, vocabulary, texts)
    if parallel:
        report["premiums"] = token_premiums(vocabulary, parallel)
    if compared := languages or (parallel if len(parallel) <= _MOST_COMPARED else {}):
        report |= compare_languages(vocabulary, compared)
    if weights or verify:
        report["under_trained"] = _audit_weights(folder, vocabulary, verify)
    return report | {"recommendation": recommend(vocabulary, kind or "causal", texts, trials)}


def _audit_weights(folder: Path, vocabulary: Vocabulary, verify: bool) -> Json:
    from tokengraft.pipeline.audit.verify import UNREPEATABLE, repeat_probability
    from tokengraft.pipeline.checkpoint.layout import read_layout
    from tokengraft.pipeline.checkpoint.under_trained import under_trained
    from tokengraft.pipeline.model.loading import load_model
    from tokengraft.pipeline.system.runtime import Runtime

    rows = read_layout(folder).stored_rows()
    ids = np.flatnonzero(under_trained(vocabulary, rows))
    report = listing(vocabulary, ids.tolist()) | {"ids": ids.tolist()}
    if verify:
        ids = ids[ids < len(rows)]
        ids = ids[np.linspace(0, len(ids), min(len(ids), _MOST_VERIFIED), endpoint=False).astype(int)]
        runtime = Runtime.choose(stored_in_bf16=is_bf16(read_json(folder / "config.json")))
        chances = repeat_probability(load_model(folder, runtime), vocabulary, ids.tolist())
        report |= {"prompted": len(ids), "verified": listing(vocabulary, ids[chances < UNREPEATABLE].tolist())}
    return report
