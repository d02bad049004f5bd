"""Starting a token from text of the user's choice."""

from dataclasses import replace

import numpy as np

from tokengraft.pipeline.checkpoint.rows import weighted_rows
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def override_links(graft: Graft) -> Links:
    """For each overridden token, the source tokens of its text, in equal shares."""
    rows: list[list[int]] = [[] for _ in range(len(graft.target))]
    for token, text in graft.settings.init.overrides.items():
        i, marker = overridden_id(graft.target, token), _marker(graft.source, text)
        pieces_of_text = graft.source.split(text.encode()) if marker is None else [marker]
        rows[i] = [piece for piece in pieces_of_text if graft.trained[piece]]
        if not rows[i]:
            raise InputError(f"The source model has no trained token for {text!r} in init.overrides; use other text.")
    return Links.from_lists(rows, len(graft.source)).normalized()


def overridden_id(target: Vocabulary, token: str) -> int:
    i = target.index.get(token.encode(), _marker(target, token))
    if i is None:
        pieces = [target.label(piece) for piece in target.split(token.encode())]
        raise InputError(
            f"init.overrides names {token!r}, which the new tokenizer splits into {pieces}; "
            "name one token, with its leading space if it has one."
        )
    return i


def _marker(vocabulary: Vocabulary, name: str) -> int | None:
    """The special or added token of this name."""
    i = vocabulary.tokenizer.token_to_id(name)
    return i if i is not None and (vocabulary.special[i] or i in vocabulary.added) else None


def apply_overrides(result: Initialized, graft: Graft, overrides: Links) -> Initialized:
    chosen = np.flatnonzero(overrides.counts)
    recipes = Links.from_matrix(overrides.matrix()[chosen])
    rows, source = result.rows.map(lambda part: part.clone()), graft.stored_rows
    for part, source_part in ((rows.head, source.head), (rows.input, source.input), (rows.bias, source.bias)):
        if part is not None and source_part is not None:
            part[chosen] = weighted_rows(recipes, source_part)
    weights = {
        side: links.keep(overrides.counts[links.targets] == 0).followed_by(overrides)
        for side, links in result.weights.items()
    }
    return replace(result, rows=rows, weights=weights, report=result.report | {"overridden_tokens": len(chosen)})
