"""`adopt`: an existing tokenizer, with every id as it is."""

import copy
import logging
import re
from pathlib import Path

from tokenizers import Tokenizer

from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, folder_kind
from tokengraft.pipeline.system.json_files import Json, read_json
from tokengraft.pipeline.tokenizer.framing import drops_space_before, framed_like
from tokengraft.pipeline.vocab.chat import template_markers
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_IMAGE_MARKER = re.compile("im(a?g)|vision|video|audio|patch|tile", re.IGNORECASE)
MODEL_OPTIONS = ("model_input_names", "padding_side", "truncation_side")
"""Settings that suit the model, whatever its vocabulary."""


def adopt_tokenizer(source: Vocabulary, adopted: Vocabulary) -> Vocabulary:
    """The adopted tokens, with the special tokens around a text and the options that the model was trained with."""
    target = _with_roles_and_options(source, adopted)
    changes: Json = {"post_processor": framed_like(source, target)}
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
    tokenizer = Tokenizer.from_str(adopted.tokenizer.to_str())
    tokenizer.add_special_tokens(list(dict.fromkeys(needed)))
    options = adopted.options | {
        "additional_special_tokens": [*dict.fromkeys(adopted.listed_tokens + source.listed_tokens)]
    }
    options |= {"extra_special_tokens": adopted.named_tokens | source.named_tokens} if source.named_tokens else {}
    return Vocabulary(tokenizer.to_str(), adopted.role_names | roles, options)


def _with_roles_and_options(source: Vocabulary, adopted: Vocabulary) -> Vocabulary:
    """The source's chat template is kept if its markers exist."""
    target = copy.copy(adopted)
    target.options = {key: value for key, value in adopted.options.items() if key not in MODEL_OPTIONS}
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
