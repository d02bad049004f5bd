"""`adopt`: an existing tokenizer, with every id as it is."""

import copy
import logging

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.framing import drops_space_before, framed_like
from tokengraft.pipeline.vocab.chat import template_markers
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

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
