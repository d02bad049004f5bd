"""A folder's tokenizer as transformers loads it: with all that its config and its class add to the files."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokengraft.pipeline.hub.repository import SENTENCEPIECE_FILES, TEKKEN_FILE, tokenizer_paths
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.json_files import read_json, write_json
from tokengraft.pipeline.vocab.spelling import Spelling, adds_space, family_of

# A tekken.json before version 7 lists no special tokens, and has these.
_EARLY_TEKKEN_MARKERS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_TEKKEN_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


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
    ours, theirs = json.loads(saved.to_str()), json.loads(built.to_str())
    if (family_of(ours), Spelling.of(ours)) != (family_of(theirs), Spelling.of(theirs)):
        return None
    added = {token["content"]: token for definition in (ours, theirs) for token in definition["added_tokens"]}
    merged = theirs | {"model": ours["model"], "added_tokens": list(added.values())}
    if Spelling.of(ours).byte_level and adds_space(ours["pre_tokenizer"]) == adds_space(theirs["pre_tokenizer"]):
        merged["pre_tokenizer"] = ours["pre_tokenizer"]
    result = Tokenizer.from_str(json.dumps(merged))
    return result.to_str() if built.get_vocab().items() <= result.get_vocab().items() else None
