"""Tokenizer folders: read as users get them, and written so that transformers 4 and 5 load them unchanged."""

import hashlib
from copy import copy, deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokengraft.pipeline.hub.model_config import translator_problem
from tokengraft.pipeline.hub.repository import processor_template, tokenizer_paths
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.system.kept import kept
from tokengraft.pipeline.vocab.loaded import load_tokenizer
from tokengraft.pipeline.vocab.vocabulary import ROLES, Vocabulary

_DEFAULT_OPTIONS: Json = {
    "chat_template": None,
    "model_max_length": int(1e30),
    "padding_side": "right",
    "truncation_side": "right",
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
    "split_special_tokens": False,
    "additional_special_tokens": [],
    "response_template": None,
}
"""What tokenizer_config.json carries over, and what the plain class does where it is silent."""
# transformers 4 has other defaults for these, and a model's own class would add its default tokens.
_ALWAYS_WRITTEN: Json = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    **{key: _DEFAULT_OPTIONS[key] for key in ("model_input_names", "clean_up_tokenization_spaces")},
    **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MASKED_LM_ROLES = (
    {"cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "pad": "[PAD]", "unk": "[UNK]"},
    {"cls": "<s>", "sep": "</s>", "mask": "<mask>", "pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"},
)


def load_vocabulary(folder: Path) -> Vocabulary:
    """The tokenizer that AutoTokenizer gives for the folder. One that we wrote is read without transformers."""
    config = read_json(folder / "tokenizer_config.json")
    config.pop("auto_map", None)  # its code is never run
    has_side_files = any((folder / name).exists() for name in ("special_tokens_map.json", "added_tokens.json"))
    if _ALWAYS_WRITTEN.keys() <= config.keys() and (folder / "tokenizer.json").exists() and not has_side_files:
        vocabulary = read_vocabulary(folder)
        if config.items() <= _config_to_save(vocabulary).items():  # an edit may have declared a new token
            return vocabulary
    digests = tuple((path.name, hashlib.sha256(path.read_bytes()).digest()) for path in tokenizer_paths(folder))
    return with_implied_roles(_parsed(*deepcopy(_loaded(folder, digests))), folder)


def read_vocabulary(folder: Path) -> Vocabulary:
    """As the files say, without what the tokenizer's class would change, and without importing transformers."""
    if not (folder / "tokenizer.json").exists():
        return load_vocabulary(folder)
    config = _config(folder)
    options = {key: config[key] for key in _DEFAULT_OPTIONS if config.get(key) is not None}
    if (template := folder / "chat_template.jinja").exists():
        options["chat_template"] = template.read_text("utf-8")
    if further := sorted(folder.glob("additional_chat_templates/*.jinja")):
        default = {"default": options["chat_template"]} if "chat_template" in options else {}
        options["chat_template"] = default | {path.stem: path.read_text("utf-8") for path in further}
    roles = {role: _content(token) for role in ROLES if (token := config.get(f"{role}_token"))}
    try:
        vocabulary = _parsed((folder / "tokenizer.json").read_text("utf-8-sig"), roles, _as_saved(options, config))
    except Exception as error:  # tokenizers raises bare Exceptions
        raise InputError(f"{folder}/tokenizer.json is no tokenizer ({first_line(error)}); save it again.") from error
    declared = _declared_tokens(folder, config)
    if absent := [token for token in declared if vocabulary.tokenizer.token_to_id(token.content) is None]:
        tokenizer = Tokenizer.from_str(vocabulary.tokenizer.to_str())
        tokenizer.add_tokens(absent)
        vocabulary = Vocabulary(tokenizer.to_str(), roles, vocabulary.options)
    return with_implied_roles(vocabulary, folder)


def _parsed(serialized: str, roles: dict[str, str], options: Json) -> Vocabulary:
    """A run's steps share what takes seconds to work out for a large vocabulary."""

    def parse() -> Vocabulary:
        vocabulary = Vocabulary(serialized, roles)
        vocabulary.index  # noqa: B018  so that every copy has it
        return vocabulary

    key = hashlib.sha256(serialized.encode()).digest(), tuple(sorted(roles.items()))
    vocabulary = copy(kept("vocabulary", key, parse, most=3))
    vocabulary.options = options
    return vocabulary


@lru_cache(maxsize=4)
def _loaded(folder: Path, digests: object) -> tuple[str, dict[str, str], Json]:
    """Cached, since a run asks for its source many times. `digests` is there so that a changed file misses."""
    if (folder / "tokenizer.json").exists():
        read_vocabulary(folder)  # for a quick and clear error if a file is damaged
    elif problem := translator_problem(folder):
        raise InputError(f"The model in {folder} {problem}.")
    tokenizer, serialized = load_tokenizer(folder)
    return serialized, *_roles_and_options(tokenizer)


def _config(folder: Path) -> Json:
    return read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _declared_tokens(folder: Path, config: Json) -> list[AddedToken]:
    """The added tokens that files other than tokenizer.json list, in the order of their ids."""
    listed = config.get("added_tokens_decoder")
    if listed is None:
        listed = {i: {"content": name} for name, i in read_json(folder / "added_tokens.json").items()}
    tokens = (listed[i] for i in sorted(listed, key=int))
    return [AddedToken(token["content"], **{key: token[key] for key in _FLAGS if key in token}) for token in tokens]


def _as_saved(options: Json, config: Json) -> Json:
    """With templates and special tokens in the one form that transformers 4 and 5 both read."""
    options = dict(options)
    if isinstance(templates := options.get("chat_template"), dict):
        options["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    if listed := options.get("additional_special_tokens"):
        options["additional_special_tokens"] = list(map(_content, listed))
    groups = (config, config.get("extra_special_tokens"), config.get("model_specific_special_tokens"))
    named = {
        key: name
        for group in groups
        if isinstance(group, dict)
        for key, token in group.items()
        if key.endswith("_token") and key.removesuffix("_token") not in ROLES
        if isinstance(name := _content(token), str)
    }
    return options | ({"extra_special_tokens": named} if named else {})


def with_implied_roles(vocabulary: Vocabulary, folder: Path) -> Vocabulary:
    """Roles that no tokenizer file names, not even as absent. GPT-2's are in its model's config.

    Likewise a chat template that only the model's processor has.
    """
    config, model_config = _config(folder), read_json(folder / "config.json")
    ids = {role: model_config.get(f"{role}_token_id") for role in ("eos", "bos")}
    implied = _conventional_roles(vocabulary)
    implied |= {role: i for role, i in ids.items() if isinstance(i, int) and i in vocabulary.added}
    roles = {role: i for role, i in implied.items() if f"{role}_token" not in config} | vocabulary.roles
    vocabulary.roles = {role: roles[role] for role in ROLES if role in roles}
    vocabulary.mark_special(list(roles.values()))
    if template := processor_template(folder):
        vocabulary.options = {"chat_template": template} | vocabulary.options
    return vocabulary


def _conventional_roles(vocabulary: Vocabulary) -> dict[str, int]:
    """BERT's, RoBERTa's and XLM-R's files leave their roles to the defaults of transformers' classes."""
    special = {vocabulary.names[i]: i for i in vocabulary.added if vocabulary.special[i]}
    for names in _MASKED_LM_ROLES:
        if names["mask"] in special and names["cls"] in special:
            return {role: special[name] for role, name in names.items() if name in special}
    return {}


def as_vocabulary(tokenizer: Any) -> Vocabulary:
    """From a transformers tokenizer in memory."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"A {type(tokenizer).__name__} is not a fast tokenizer; pass one that AutoTokenizer loaded.")
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), *_roles_and_options(tokenizer))


def _roles_and_options(tokenizer: Any) -> tuple[dict[str, str], Json]:
    named = tokenizer.special_tokens_map
    roles = {role: str(name) for role in ROLES if (name := named.get(f"{role}_token"))}
    options = {key: value for key in _DEFAULT_OPTIONS if (value := getattr(tokenizer, key, None)) is not None}
    options["additional_special_tokens"] = list(map(str, tokenizer.extra_special_tokens))
    return roles, _as_saved({key: value for key, value in options.items() if value != _DEFAULT_OPTIONS[key]}, named)


def save_vocabulary(vocabulary: Vocabulary, folder: Path) -> None:
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", _config_to_save(vocabulary))


def _config_to_save(vocabulary: Vocabulary) -> Json:
    roles = {f"{role}_token": vocabulary.names[i] for role, i in vocabulary.roles.items()}
    # transformers would add a named or listed token that the vocabulary lacks.
    present = {"extra_special_tokens": vocabulary.named_tokens, "additional_special_tokens": vocabulary.listed_tokens}
    options: Json = {key: present.get(key, value) for key, value in vocabulary.options.items()}
    if (vocabulary.definition["pre_tokenizer"] or {}).get("add_prefix_space"):
        options["add_prefix_space"] = True  # transformers 4 would turn it off
    return _ALWAYS_WRITTEN | roles | options
