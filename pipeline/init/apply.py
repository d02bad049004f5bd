"""Running an initializer, and what follows every one of them."""

import logging
from dataclasses import replace

import numpy as np

from tokengraft.pipeline.checkpoint.embeddings import weighted_rows
from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.init.read_only import silent_row, with_silent_head
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def initialize(method: str, graft: Graft) -> Initialized:
    rowless = max(0, len(graft.source) - len(graft.stored_rows))
    untrained = int(graft.under_trained.sum()) - rowless
    if rowless:
        log.warning("%d source tokens have no embedding; nothing is taken from them.", rowless)
    overrides = _overrides(graft)
    silent = silent_row(graft) if graft.read_only.any() else None  # first, while no other matrix takes memory
    result: Initialized = METHODS[method].load()(graft)
    if graft.as_task and graft.stored_rows.tied:  # it has no LM head, or one that its architecture cannot untie
        result = replace(result, rows=replace(result.rows, head=result.rows.input))
    if len(overrides.sources):
        result = _overridden(result, graft, overrides)
    if silent is not None:
        result = with_silent_head(result, graft, silent)
    # A NaN or infinity shows in the extremes, which take no memory to find.
    if not all(extreme.isfinite() for part in result.rows.tensors() for extreme in part.aminmax()):
        raise FloatingPointError(f"{method} gave embeddings that are not finite; check the source's weights.")
    report = {
        "method": method,
        "shared_tokens": int(graft.copied.sum()),
        "new_tokens": int((~graft.copied).sum()),
        "untrained_source_rows": untrained,
        "source_tokens_without_rows": rowless,
        "tied": result.rows.tied,
        "vocabulary_parameters": {
            "source": sum(part.numel() for part in graft.stored_rows.tensors()),
            "result": sum(part.numel() for part in result.rows.tensors()),
            "cost_of_untying": result.rows.head.numel() if graft.stored_rows.tied and not result.rows.tied else 0,
        },
    }
    return replace(result, report=report | result.report)


def overridden_id(target: Vocabulary, token: str) -> int:
    i = target.index.get(token.encode(), _marker(target, token))
    if i is None:
        pieces = [target.label(piece) for piece in target.split(token.encode())]
        raise InputError(
            f"init.overrides names {token!r}, which the new tokenizer splits into {pieces}; "
            "name one token, with its leading space if it has one."
        )
    return i


def _overrides(graft: Graft) -> Alignment:
    """For each overridden token, the source tokens of its text, in equal shares."""
    rows: list[list[int]] = [[] for _ in range(len(graft.target))]
    # Whatever the method, a new language's code starts as the related one's.
    related = {}
    if (added := graft.languages) and added.code and added.like:
        related[added.code] = f" {added.like}" if _marker(graft.source, added.like) is None else added.like
    for token, text in (related | graft.settings.init.overrides).items():
        i, marker = overridden_id(graft.target, token), _marker(graft.source, text)
        pieces_of_text = graft.source.split(text.encode()) if marker is None else [marker]
        rows[i] = [piece for piece in pieces_of_text if graft.trained[piece]]
        if not rows[i]:
            raise InputError(f"The source model has no trained token for {text!r} in init.overrides; use other text.")
    return Alignment.from_lists(rows, len(graft.source)).normalized()


def _overridden(result: Initialized, graft: Graft, overrides: Alignment) -> Initialized:
    chosen = np.flatnonzero(overrides.counts)
    recipes = Alignment.from_matrix(overrides.matrix()[chosen])
    rows, source = result.rows.map(lambda part: part.clone()), graft.stored_rows
    for part, source_part in ((rows.head, source.head), (rows.input, source.input), (rows.bias, source.bias)):
        if part is not None and source_part is not None:
            part[chosen] = weighted_rows(recipes, source_part)
    weights = {
        side: mixture.keep(overrides.counts[mixture.targets] == 0).followed_by(overrides)
        for side, mixture in result.weights.items()
    }
    return replace(result, rows=rows, weights=weights, report=result.report | {"overridden_tokens": len(chosen)})


def _marker(vocabulary: Vocabulary, name: str) -> int | None:
    """The special or added token of this name."""
    i = vocabulary.tokenizer.token_to_id(name)
    return i if i is not None and (vocabulary.special[i] or i in vocabulary.added) else None
