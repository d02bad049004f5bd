"""`adopt`: an existing tokenizer with every id as it is, and the special tokens that frame a text."""

import copy
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Encoding, Tokenizer, models

from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, folder_kind
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.vocab.chat import template_markers
from tokengraft.pipeline.vocab.files import CLASS_OPTIONS
from tokengraft.pipeline.vocab.spelling import components
from tokengraft.pipeline.vocab.vocabulary import FIRST_READ_ONLY, Vocabulary

log = logging.getLogger(__name__)

MODEL_OPTIONS = ("model_input_names", "padding_side", "truncation_side")
"""Settings that suit the model, whatever its vocabulary."""
Frame = list[tuple[int | str, int]]
"""An input's parts in order, each with its type id: an added token's id, or "A" and "B" for the texts."""
_OPENING, _CLOSING = ("bos", "cls"), ("eos", "sep")
_IMAGE_MARKER = re.compile("im(a?g)|vision|video|audio|patch|tile", re.IGNORECASE)


def adopt_tokenizer(source: Vocabulary, adopted: Vocabulary) -> Vocabulary:
    """The adopted tokens, with the special tokens around a text and the options that the model was trained with."""
    target = _with_roles_and_options(source, adopted)
    changes: Json = {"post_processor": _framed_like(source, target)}
    mask = target.roles.get("mask")
    if "mask" in source.roles and drops_space_before(source, [source.role_names["mask"]]):
        changes["added_tokens"] = [
            token | {"lstrip": True} if i == mask else token for i, token in target.added.items()
        ]
    return target.redefined(target.definition | changes)


def with_needed_markers(source: Vocabulary, adopted: Vocabulary, folder: Path) -> Vocabulary:
    """With, after its last id, the source's tokens that the model cannot work without: a wrapper's image markers,
    and a task model's frame, padding and sentinels."""
    config, needed, roles = read_json(folder / "config.json"), [], {}
    if "text_config" in config:
        ids = [value for key, value in config.items() if key.endswith(("_token_id", "_token_index"))]
        marked = [i for i in source.added if i in ids and i not in source.roles.values()]
        needed += [*(source.names[i] for i in marked), *source.named_tokens.values()]
        needed += [source.names[i] for i in source.added if _IMAGE_MARKER.search(source.names[i])]
    if folder_kind(folder) not in LANGUAGE_MODELS:
        served: dict[int, int] = {}
        for role, i in source.roles.items():
            # One token cannot stand for two that the model tells apart.
            if role != "unk" and (role not in adopted.roles or served.setdefault(adopted.roles[role], i) != i):
                roles[role] = source.names[i]
        needed += [*roles.values(), *source.listed_tokens]
    if not needed:
        return adopted
    tokenizer = adopted.marker_reader()
    tokenizer.add_special_tokens(list(dict.fromkeys(needed)))
    options = adopted.options | {
        "additional_special_tokens": [*dict.fromkeys(adopted.listed_tokens + source.listed_tokens)]
    }
    options |= {"extra_special_tokens": adopted.named_tokens | source.named_tokens} if source.named_tokens else {}
    return Vocabulary(tokenizer.to_str(), adopted.role_names | roles, options)


def frames(framer: Tokenizer) -> tuple[Frame, Frame]:
    """Of a single text and of a pair, whatever kind of post-processor makes them."""
    tokenizer = Tokenizer(models.WordLevel({"A": 0, "B": 1}, "A"))
    tokenizer.post_processor = framer.post_processor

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

    single, pair = map(translated, frames(source.tokenizer))
    return single, pair


def drops_space_before(vocabulary: Vocabulary, markers: Sequence[str]) -> set[str]:
    """The markers before which a space is no token, as every one is for BERT."""
    tokenizer = vocabulary.marker_reader()
    bare = tokenizer.encode("a", add_special_tokens=False).ids
    spaced = tokenizer.encode_batch_fast([f"a {name}" for name in markers], add_special_tokens=False)
    return {
        name
        for name, encoding in zip(markers, spaced, strict=True)
        if encoding.ids == [*bare, tokenizer.token_to_id(name)]
    }


def _with_roles_and_options(source: Vocabulary, adopted: Vocabulary) -> Vocabulary:
    """The source's chat template is kept if its markers exist."""
    target = copy.copy(adopted)
    dropped = (*MODEL_OPTIONS, *CLASS_OPTIONS, FIRST_READ_ONLY)
    target.options = {key: value for key, value in adopted.options.items() if key not in dropped}
    target.options |= {
        key: value for key, value in source.options.items() if key in (*MODEL_OPTIONS, "model_max_length")
    }
    for role in ("eos", "bos"):
        if role in source.roles and role not in adopted.roles:
            namesake = adopted.tokenizer.token_to_id(source.role_names[role])
            if namesake is not None and adopted.special[namesake]:
                target.roles = target.roles | {role: namesake}
    if template := source.options.get("chat_template"):
        markers = template_markers(source)
        if missing := [name for name in markers if adopted.tokenizer.token_to_id(name) is None]:
            log.warning("The adopted tokenizer lacks %s, so the source's chat template is dropped.", ", ".join(missing))
        else:
            target.options["chat_template"] = template
            if source.named_tokens:
                target.options["extra_special_tokens"] = adopted.named_tokens | source.named_tokens
            # The token that ends the template's turns must be the one that stops generation.
            ids = {role: adopted.names.index(name) for role, name in source.role_names.items() if name in markers}
            target.roles = target.roles | {role: i for role, i in ids.items() if adopted.special[i]}
    return target


def _framed_like(source: Vocabulary, target: Vocabulary) -> Json | None:
    """A post-processor for the target that adds what the source's does: T5's own would end every prompt."""
    single, pair = translated_frames(source, target)
    own, own_pair = frames(target.tokenizer)
    if len(single) < len(wanted := frames(source.tokenizer)[0]):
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


def _counterpart(source: Vocabulary, target: Vocabulary, i: int, opens: bool) -> int | None:
    held = [role for role, holder in source.roles.items() if holder == i]
    alike = _OPENING if opens else _CLOSING
    roles = [*(role for role in alike if role in held), *(alike if set(alike) & set(held) else ()), *held]
    namesake = target.tokenizer.token_to_id(source.names[i])
    choices = (*map(target.roles.get, roles), namesake if namesake in target.added else None)
    return next((choice for choice in choices if choice is not None), None)


def _shown(vocabulary: Vocabulary, frame: Frame) -> str:
    return repr(" ".join("TEXT" if isinstance(part, str) else vocabulary.names[part] for part, _ in frame))
