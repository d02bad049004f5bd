"""The special tokens that a tokenizer puts around a text, and the spaces that it reads beside them."""

import logging
from collections.abc import Sequence

from tokenizers import Encoding, Tokenizer, models

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.spelling import components
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

Frame = list[tuple[int | str, int]]
"""An input's parts in order, each with its type id: an added token's id, or "A" and "B" for the texts."""
_OPENING, _CLOSING = ("bos", "cls"), ("eos", "sep")


def frames(vocabulary: Vocabulary) -> tuple[Frame, Frame]:
    """Of a single text and of a pair, whatever kind of post-processor makes them."""
    tokenizer = Tokenizer(models.WordLevel({"A": 0, "B": 1}, "A"))
    tokenizer.post_processor = vocabulary.tokenizer.post_processor

    def frame(encoding: Encoding) -> Frame:
        parts = zip(encoding.special_tokens_mask, encoding.ids, encoding.tokens, encoding.type_ids, strict=True)
        return [(i if is_added else text, type_id) for is_added, i, text, type_id in parts]

    return frame(tokenizer.encode("A")), frame(tokenizer.encode("A", "B"))


def translated_frames(source: Vocabulary, target: Vocabulary) -> tuple[Frame, Frame]:
    """The source's frames in the target's ids, without the tokens that it has nothing for."""

    def translated(frame: Frame) -> Frame:
        parts = [
            (part if isinstance(part, str) else _counterpart(source, target, part, opens=place == 0), type_id)
            for place, (part, type_id) in enumerate(frame)
        ]
        return [(part, type_id) for part, type_id in parts if part is not None]

    single, pair = map(translated, frames(source))
    return single, pair


def framed_like(source: Vocabulary, target: Vocabulary) -> Json | None:
    """A post-processor for the target that adds what the source's does: T5's own would end every prompt."""
    single, pair = translated_frames(source, target)
    own, own_pair = frames(target)
    if len(single) < len(wanted := frames(source)[0]):
        log.warning(
            "The model's prompts are %s, but the adopted tokenizer has tokens only for %s.",
            _shown(source, wanted),
            _shown(target, single),
        )
    elif single != own:
        log.warning(
            "The adopted tokenizer makes prompts %s; the result makes them %s, as the model knows them.",
            _shown(target, own),
            _shown(target, single),
        )
    if (single, pair) == (own, own_pair):
        return target.definition["post_processor"]

    def piece(part: int | str, type_id: int) -> Json:
        kind, name = ("Sequence", part) if isinstance(part, str) else ("SpecialToken", target.names[part])
        return {kind: {"id": name, "type_id": type_id}}

    added = {target.names[part]: part for part, _ in (*single, *pair) if isinstance(part, int)}
    template = {
        "type": "TemplateProcessing",
        "single": [piece(*part) for part in single],
        "pair": [piece(*part) for part in pair],
        "special_tokens": {name: {"id": name, "ids": [i], "tokens": [name]} for name, i in added.items()},
    }
    offsets = [part for part in components(target.definition["post_processor"]) if part["type"] == "ByteLevel"]
    return {"type": "Sequence", "processors": [*offsets, template]} if offsets else template


def drops_space_before(vocabulary: Vocabulary, markers: Sequence[str]) -> set[str]:
    """The markers before which a space is no token, as every one is for BERT."""
    tokenizer = Tokenizer.from_str(vocabulary.tokenizer.to_str())  # unlike ours, it reads markers as markers
    bare = tokenizer.encode("a", add_special_tokens=False).ids
    spaced = tokenizer.encode_batch_fast([f"a {name}" for name in markers], add_special_tokens=False)
    return {
        name
        for name, encoding in zip(markers, spaced, strict=True)
        if encoding.ids == [*bare, tokenizer.token_to_id(name)]
    }


def _counterpart(source: Vocabulary, target: Vocabulary, i: int, opens: bool) -> int | None:
    held = [role for role, holder in source.roles.items() if holder == i]
    alike = _OPENING if opens else _CLOSING
    roles = [*(role for role in alike if role in held), *(alike if set(alike) & set(held) else ()), *held]
    namesake = target.tokenizer.token_to_id(source.names[i])
    choices = (*map(target.roles.get, roles), namesake if namesake in target.added else None)
    return next((choice for choice in choices if choice is not None), None)


def _shown(vocabulary: Vocabulary, frame: Frame) -> str:
    return repr(" ".join("TEXT" if isinstance(part, str) else vocabulary.names[part] for part, _ in frame))
