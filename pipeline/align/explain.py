"""Which source tokens went into a target token's embedding and LM head."""

import numpy as np

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_MOST_SHOWN = 8
_INTERNAL = ("pieces", "piece_similarity", "spare_neighbours", "spare_cooccurrence")


def explain_tokens(
    text: str,
    source: Vocabulary | None,
    target: Vocabulary,
    signals: dict[str, Alignment],
    weights: dict[str, Alignment],
) -> list[Json]:
    """For the token that `text` spells or names, or else for each token that it splits into.

    With no `source`, its tokens are given as ids.
    """
    whole = target.index.get(
        text.encode(errors="surrogateescape"), target.tokenizer.token_to_id(text.encode(errors="replace").decode())
    )
    ids = [whole] if whole is not None else target.split(text.encode(errors="surrogateescape"))
    # A shared token is its own one piece.
    is_shared = match_shared(source, target) >= 0 if source else signals["pieces"].counts == 1

    def label(i: int) -> str:
        return source.label(i) if source else f"#{i}"

    def strongest(alignment: Alignment, i: int) -> list[Json]:
        sources, values = alignment.row(i)
        order = np.argsort(-np.abs(values), kind="stable")[:_MOST_SHOWN]
        return [{"token": label(sources[j]), "id": int(sources[j]), "value": round(float(values[j]), 4)} for j in order]

    return [
        {
            "token": target.label(i),
            "id": i,
            "shared": bool(is_shared[i]),
            "pieces": [label(piece) for piece in signals["pieces"].row(i)[0]],
            **{name: strongest(alignment, i) for name, alignment in signals.items() if name not in _INTERNAL},
            "weights": {side: strongest(alignment, i) for side, alignment in weights.items()},
        }
        for i in ids
    ]
