"""Tokenizer folders: read as their files say, and written so that transformers 4 and 5 load them unchanged."""

from pathlib import Path
from typing import Any

from tokengraft.pipeline.errors import InputError, first_line
from tokengraft.pipeline.json_files import Json, read_json, write_json
from tokengraft.pipeline.vocab.vocabulary import ROLES, Vocabulary

_CARRIED_OPTIONS = ("chat_template", "model_max_length", "padding_side", "truncation_side")
_MASKED_LM_ROLES = (
    {"cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "pad": "[PAD]", "unk": "[UNK]"},
    {"cls": "<s>", "sep": "</s>", "mask": "<mask>", "pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"},
)


def load_vocabulary(folder: Path) -> Vocabulary:
    """Reads tokenizer.json itself, because AutoTokenizer rebuilds some pipelines from its own defaults."""
    if not (folder / "tokenizer.json").exists():
        return _convert_slow_tokenizer(folder)
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    options = {key: config[key] for key in _CARRIED_OPTIONS if config.get(key) is not None}
    if (template := folder / "chat_template.jinja").exists():
        options["chat_template"] = template.read_text("utf-8")
    if further := sorted(folder.glob("additional_chat_templates/*.jinja")):
        default = {"default": options["chat_template"]} if "chat_template" in options else {}
        options["chat_template"] = default | {path.stem: path.read_text("utf-8") for path in further}
    options = _as_saved(options, config)
    named = {role: config.get(f"{role}_token") for role in ROLES}
    roles = {role: token["content"] if isinstance(token, dict) else token for role, token in named.items() if token}
    try:
        vocabulary = Vocabulary((folder / "tokenizer.json").read_text("utf-8-sig"), roles, options)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise InputError(f"{folder}/tokenizer.json is no tokenizer ({first_line(error)}); save it again.") from error
    # GPT-2's tokenizer files name no roles; its model config does.
    model_config = read_json(folder / "config.json")
    for role in ("eos", "bos"):
        i = model_config.get(f"{role}_token_id")
        if f"{role}_token" not in config and isinstance(i, int) and i in vocabulary.added:
            vocabulary.roles[role] = i
    for role, i in _conventional_roles(vocabulary).items():
        if f"{role}_token" not in config:
            vocabulary.roles.setdefault(role, i)
    vocabulary.roles = {role: vocabulary.roles[role] for role in ROLES if role in vocabulary.roles}
    vocabulary.special[list(vocabulary.roles.values())] = True
    return vocabulary


def _as_saved(options: Json, config: Json) -> Json:
    """With several templates and the named tokens in the one form that transformers 4 and 5 both read."""
    if isinstance(templates := options.get("chat_template"), dict):
        options = options | {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}
    groups = (config, config.get("extra_special_tokens"), config.get("model_specific_special_tokens"))
    named = {
        key: name
        for group in groups
        if isinstance(group, dict)
        for key, token in group.items()
        if key.endswith("_token") and key.removesuffix("_token") not in ROLES
        if isinstance(name := token.get("content") if isinstance(token, dict) else token, str)
    }
    return options | ({"extra_special_tokens": named} if named else {})


def _conventional_roles(vocabulary: Vocabulary) -> dict[str, int]:
    """BERT's, RoBERTa's and XLM-R's files leave their roles to the defaults of transformers' classes."""
    special = {vocabulary.names[i]: i for i in vocabulary.added if vocabulary.special[i]}
    for names in _MASKED_LM_ROLES:
        if names["mask"] in special and names["cls"] in special:
            return {role: special[name] for role, name in names.items() if name in special}
    return {}


def _convert_slow_tokenizer(folder: Path) -> Vocabulary:
    from transformers import AutoTokenizer

    try:
        return as_vocabulary(AutoTokenizer.from_pretrained(folder))
    except Exception as error:
        raise InputError(
            f"{folder} has no tokenizer.json and transformers cannot make one ({first_line(error)}); add that file."
        ) from error


def as_vocabulary(tokenizer: Any) -> Vocabulary:
    """From a transformers tokenizer in memory."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"A {type(tokenizer).__name__} is not a fast tokenizer; pass one that AutoTokenizer loaded.")
    roles = {role: str(name) for role in ROLES if (name := tokenizer.special_tokens_map.get(f"{role}_token"))}
    options = {key: value for key in _CARRIED_OPTIONS if (value := getattr(tokenizer, key, None)) is not None}
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), roles, _as_saved(options, tokenizer.special_tokens_map))


def save_vocabulary(vocabulary: Vocabulary, folder: Path) -> None:
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    # Absent roles are written as null: a model's own tokenizer class would otherwise add its default tokens.
    roles: Json = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
    roles |= {f"{role}_token": vocabulary.names[i] for role, i in vocabulary.roles.items()}
    fixed = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    # transformers would add a named token that the vocabulary lacks.
    named = {"extra_special_tokens": vocabulary.named_tokens} if "extra_special_tokens" in vocabulary.options else {}
    write_json(folder / "tokenizer_config.json", fixed | roles | vocabulary.options | named)
