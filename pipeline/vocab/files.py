"""Tokenizer folders: read as transformers loads them, and written so that versions 4 and 5 load them unchanged."""

import hashlib
import json
import shutil
import tempfile
from copy import copy, deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokengraft.pipeline.hub.model_config import SPM_FILES, TRANSLATORS, translator_class, translator_problem
from tokengraft.pipeline.hub.repository import SENTENCEPIECE_FILES, TEKKEN_FILE, processor_template, tokenizer_paths
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.memory import kept
from tokengraft.pipeline.vocab.spelling import Spelling, adds_space, family_of
from tokengraft.pipeline.vocab.spm_files import read_spm_files, write_spm_files
from tokengraft.pipeline.vocab.vocabulary import FIRST_READ_ONLY, ROLES, Vocabulary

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
    FIRST_READ_ONLY: None,
}
"""What tokenizer_config.json carries over, and what the plain class does where it is silent."""
# transformers 4 has other defaults for these, and a model's own class would add its default tokens.
_ALWAYS_WRITTEN: Json = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    **{key: _DEFAULT_OPTIONS[key] for key in ("model_input_names", "clean_up_tokenization_spaces")},
    **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")),
}
CLASS_OPTIONS = ("tokenizer_class", "src_lang", "tgt_lang")
"""What a translation model's tokenizer carries over too."""
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MASKED_LM_ROLES = (
    {"cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "pad": "[PAD]", "unk": "[UNK]"},
    {"cls": "<s>", "sep": "</s>", "mask": "<mask>", "pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"},
)
# A tekken.json before version 7 lists no special tokens, and has these.
_EARLY_TEKKEN_MARKERS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_TEKKEN_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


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
    return _with_implied_roles(_parsed(*deepcopy(_loaded(folder, digests))), folder)


def read_vocabulary(folder: Path) -> Vocabulary:
    """As the files say, without what the tokenizer's class would change, and without importing transformers."""
    if (kind := translator_class(folder)) in SPM_FILES or not (folder / "tokenizer.json").exists():
        return load_vocabulary(folder)
    config = _config(folder)
    options = {key: config[key] for key in _DEFAULT_OPTIONS if config.get(key) is not None}
    options |= _class_options(kind, config)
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
    return _with_implied_roles(vocabulary, folder)


def as_vocabulary(tokenizer: Any) -> Vocabulary:
    """From a transformers tokenizer in memory."""
    if (kind := type(tokenizer).__name__) in SPM_FILES:
        raise InputError(f"A {kind} lives in its files; save the model, and give its folder to tokengraft.tasks.run.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"A {type(tokenizer).__name__} is not a fast tokenizer; pass one that AutoTokenizer loaded.")
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), *_roles_and_options(tokenizer))


def save_vocabulary(vocabulary: Vocabulary, folder: Path) -> None:
    if vocabulary.translator_class in SPM_FILES:
        write_spm_files(vocabulary, folder)
        return
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", _config_to_save(vocabulary))


def load_tokenizer(folder: Path) -> tuple[Any, str]:
    """What AutoTokenizer gives for the folder, and a tokenizer.json that does the same with no class behind it."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        name = _copy_for_transformers(folder, copy)
        try:
            return _load_with_file(copy) if name == "tokenizer.json" else _convert(copy)
        except InputError:
            raise
        except Exception as error:  # each reader fails in its own way
            kind = "SentencePiece model" if name.endswith(".model") else "tokenizer"
            raise InputError(
                f"{folder / name} is no {kind} that transformers can load ({first_line(error)}); "
                "download the tokenizer's files again, or save them again with save_pretrained."
            ) from error


def overrides_pretokenizer(model_type: str | None) -> bool:
    """Whether AutoTokenizer forces the model's own tokenizer class on any folder of this model type."""
    if not model_type:
        return False
    from transformers.models.auto import tokenization_auto as auto

    forced = model_type in getattr(auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    generic = (None, "TokenizersBackend", "PreTrainedTokenizerFast")
    return forced and auto.TOKENIZER_MAPPING_NAMES.get(model_type) not in generic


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
    kind = translator_class(folder) or ""
    if (folder / "tokenizer.json").exists() and kind not in SPM_FILES:
        read_vocabulary(folder)  # for a quick and clear error if a file is damaged
    elif problem := translator_problem(folder):
        raise InputError(f"The model in {folder} {problem}.")
    elif kind in SPM_FILES:
        config = _config(folder)
        read = read_spm_files(folder, kind, config, [token.content for token in _declared_tokens(folder, config)])
        return read.tokenizer.to_str(), read.role_names, read.options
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


def _roles_and_options(tokenizer: Any) -> tuple[dict[str, str], Json]:
    named = tokenizer.special_tokens_map
    roles = {role: str(name) for role in ROLES if (name := named.get(f"{role}_token"))}
    options = {key: value for key in _DEFAULT_OPTIONS if (value := getattr(tokenizer, key, None)) is not None}
    options["additional_special_tokens"] = list(map(str, tokenizer.extra_special_tokens))
    options[FIRST_READ_ONLY] = tokenizer.init_kwargs.get(FIRST_READ_ONLY)
    options = {key: value for key, value in options.items() if value != _DEFAULT_OPTIONS[key]}
    return roles, _as_saved(options | _class_options(type(tokenizer).__name__, tokenizer.init_kwargs), named)


def _class_options(kind: str | None, config: Json) -> Json:
    given = config | {"tokenizer_class": kind}
    return {key: given[key] for key in CLASS_OPTIONS if given.get(key) and kind in TRANSLATORS}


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


def _config_to_save(vocabulary: Vocabulary) -> Json:
    roles = {f"{role}_token": name for role, name in vocabulary.role_names.items()}
    # transformers would add a named or listed token that the vocabulary lacks.
    present = {"extra_special_tokens": vocabulary.named_tokens, "additional_special_tokens": vocabulary.listed_tokens}
    options: Json = {key: present.get(key, value) for key, value in vocabulary.options.items()}
    if (vocabulary.definition["pre_tokenizer"] or {}).get("add_prefix_space"):
        options["add_prefix_space"] = True  # transformers 4 would turn it off
    return _ALWAYS_WRITTEN | roles | options


def _with_implied_roles(vocabulary: Vocabulary, folder: Path) -> Vocabulary:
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


def _copy_for_transformers(folder: Path, copy: Path) -> str:
    """With JSON in plain UTF-8, the only kind that transformers reads. Returns the vocabulary file's name."""
    paths = {path.relative_to(folder).as_posix(): path for path in tokenizer_paths(folder)}
    pieces = [name for pattern in SENTENCEPIECE_FILES for name, path in paths.items() if path.match(pattern)]
    preferred = ("tokenizer.json", TEKKEN_FILE, *pieces, "vocab.json", "vocab.txt")
    vocabulary = next((name for name in preferred if name in paths), None)
    if vocabulary is None:
        raise InputError(f"{folder} holds no tokenizer; name a folder or Hub id with tokenizer.json.")
    paths = {name: path for name, path in paths.items() if name not in (TEKKEN_FILE, *pieces)}
    if vocabulary in pieces:  # the one name that every class looks for; any other may give an empty tokenizer
        paths["tokenizer.model"] = folder / vocabulary
    for name, path in paths.items():
        (copy / name).parent.mkdir(exist_ok=True)
        if name.endswith(".json"):
            content = path.read_bytes()
            (copy / name).write_text(content.decode(json.detect_encoding(content), "replace"), "utf-8")
        else:
            shutil.copyfile(path, copy / name)
    if vocabulary == TEKKEN_FILE:
        markers = [{"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(_EARLY_TEKKEN_MARKERS)]
        tekken = read_json(folder / TEKKEN_FILE)
        tekken["special_tokens"] = tekken.get("special_tokens") or markers
        (copy / TEKKEN_FILE).write_text(json.dumps(tekken))
        names = {token["token_str"] for token in tekken["special_tokens"]}
        roles = {key: name for key, name in _TEKKEN_ROLES.items() if name in names}
        write_json(copy / "tokenizer_config.json", roles | read_json(folder / "tokenizer_config.json"))
    return vocabulary


def _convert(folder: Path) -> tuple[Any, str]:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    needs_remote_code = "auto_map" in read_json(folder / "tokenizer_config.json")
    loader = PreTrainedTokenizerFast if needs_remote_code else AutoTokenizer
    tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
    if type(tokenizer).__name__ == "MistralCommonBackend":  # chosen wherever mistral-common is installed
        from transformers.integrations.mistral import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(str(folder / TEKKEN_FILE))
        tokenizer.add_bos_token = True
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"{type(tokenizer).__name__} exists only as Python code, and tokengraft supports only tokenizers that have "
            "a form as tokenizer.json; choose a model whose tokenizer is a fast one."
        )
    return tokenizer, tokenizer.backend_tokenizer.to_str()


def _load_with_file(folder: Path) -> tuple[Any, str]:
    """The plain class stands in for one that needs remote code, or that misreads the file."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception:  # a model's own class fails in its own way
        pass
    else:
        if type(tokenizer) is PreTrainedTokenizerFast:
            return tokenizer, backend.to_str()
        if serialized := _with_saved_cuts(backend, Tokenizer.from_file(str(folder / "tokenizer.json"))):
            return tokenizer, serialized
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer, tokenizer.backend_tokenizer.to_str()


def _with_saved_cuts(built: Tokenizer, saved: Tokenizer) -> str | None:
    """The class's tokenizer, cutting text into the tokens that the model was trained on. None if the two disagree.

    A class rebuilds the pipeline from its defaults, and so loses SmolLM2's digit rule and Llama 3's `ignore_merges`.
    """
    in_file, in_class = json.loads(saved.to_str()), json.loads(built.to_str())
    if (family_of(in_file), Spelling.of(in_file)) != (family_of(in_class), Spelling.of(in_class)):
        return None
    added = {token["content"]: token for definition in (in_file, in_class) for token in definition["added_tokens"]}
    merged = in_class | {"model": in_file["model"], "added_tokens": list(added.values())}
    opens_alike = adds_space(in_file["pre_tokenizer"]) == adds_space(in_class["pre_tokenizer"])
    if Spelling.of(in_file).byte_level and opens_alike:
        merged["pre_tokenizer"] = in_file["pre_tokenizer"]
    result = Tokenizer.from_str(json.dumps(merged))
    return result.to_str() if built.get_vocab().items() <= result.get_vocab().items() else None
