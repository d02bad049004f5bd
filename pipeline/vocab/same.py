"""Whether two models read the same ids."""

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def check_same_vocabulary(ours: Vocabulary, theirs: Vocabulary, key: str) -> None:
    if ours.tokens != theirs.tokens:
        raise InputError(
            f"{key} has another vocabulary than this run ({len(theirs)} tokens against {len(ours)}, or other ids); "
            f"change {key}, or set tokenizer.mode to adopt and tokenizer.from to that model."
        )
