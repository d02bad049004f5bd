"""Token ids in a model's config and generation config."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_ID_ENDINGS = ("_token_id", "_token_ids", "_token_index", "suppress_tokens")
_SEQUENCE_KEYS = ("bad_words_ids", "force_words_ids", "sequence_bias")


def with_default_ids(declared: Json, full: Json) -> Json:
    """A config.json with the ids that it leaves to its class's defaults spelled out, so that they move too."""
    spelled = {key: value for key, value in full.items() if key.endswith(_ID_ENDINGS) and value is not None} | declared
    if isinstance(full.get("text_config"), dict):
        spelled["text_config"] = with_default_ids(declared.get("text_config") or {}, full["text_config"])
    return spelled


def declared_tie(model: PreTrainedModel, embeddings: Embeddings) -> bool | None:
    """None where the config must stay as it is: T5's key also scales its logits, and BART's also ties its halves."""
    return None if model.config.is_encoder_decoder or model.get_output_embeddings() is None else embeddings.tied


def stop_ids(folder: Path) -> list[int]:
    """The tokens that end the model's generation."""
    stops = read_json(folder / "generation_config.json").get("eos_token_id")
    return [stops] if isinstance(stops, int) else stops or []


def resized(config: Json, size: int, tied: bool | None) -> Json:
    sizes = {key: size for key in ("vocab_size", "decoder_vocab_size") if key in config}
    # LFM2's own key overrides the usual one.
    keys = ("tie_word_embeddings", *(["tie_embedding"] if "tie_embedding" in config else []))
    ties = {} if tied is None else dict.fromkeys(keys, tied)
    if not config.get("text_config"):
        return config | sizes | {"vocab_size": size} | ties
    return config | sizes | ties | {"text_config": resized(config["text_config"], size, tied)}


def without_padding(generation: Json, tokens: int, size: int) -> Json:
    """A generation config that never picks a row beyond the tokenizer."""
    suppressed = [*(i for i in generation.get("suppress_tokens") or [] if i < tokens), *range(tokens, size)]
    others = {key: value for key, value in generation.items() if key != "suppress_tokens"}
    return others | ({"suppress_tokens": suppressed} if suppressed else {})


class TokenIds:
    """Rewrites each id to name the same token, or the same role, in the target."""

    def __init__(self, source: Vocabulary, target: Vocabulary) -> None:
        self.source, self.target = source, target
        shared = match_shared(source, target)
        matched = np.flatnonzero(shared >= 0)
        self.moved = dict(zip(shared[matched].tolist(), matched.tolist(), strict=True))
        for i in source.added:
            if (namesake := target.tokenizer.token_to_id(source.names[i])) in target.added:
                self.moved[i] = namesake

    def config(self, config: Json, size: int, tied: bool | None) -> Json:
        had_pad = (config.get("text_config") or config).get("pad_token_id") is not None
        config = resized(self._rewrite(config), size, tied)
        text_config = config.get("text_config") or config
        # Spelled out, because a config class's defaults are ids of the old vocabulary.
        self._fill_roles(text_config)
        if text_config.get("pad_token_id") is None:
            text_config["pad_token_id"] = self.target.roles.get("pad") if had_pad else None
        for stale in ("tokenizer_class", "auto_map", "_name_or_path"):
            config.pop(stale, None)
        return config

    def generation_config(self, config: Json, size: int) -> Json:
        config = self._rewrite(config)
        self._fill_roles(config)
        config.pop("_from_model_config", None)
        return without_padding(config, len(self.target), size)

    def _fill_roles(self, config: Json) -> None:
        for role in ("bos", "eos"):
            if config.get(f"{role}_token_id") is None:
                config[f"{role}_token_id"] = self.target.roles.get(role)

    def _rewrite(self, config: Json) -> Json:
        rewritten = dict(config)
        for key, value in config.items():
            if isinstance(value, dict) and key.endswith("config"):
                rewritten[key] = self._rewrite(value)
            elif key.endswith(_ID_ENDINGS) and isinstance(value, int):
                rewritten[key] = self._move(key, value)
            elif key.endswith(_ID_ENDINGS) and isinstance(value, list):
                moved = dict.fromkeys(self._move(key, i) for i in value)
                rewritten[key] = [i for i in moved if i is not None] or None
            elif key in _SEQUENCE_KEYS and value:
                rewritten[key] = self._respell(value)
        return rewritten

    def _move(self, key: str, i: int) -> int | None:
        role = key.removesuffix("_token_id")
        if self.source.roles.get(role) == i and role in self.target.roles:
            return self.target.roles[role]
        if i >= max(len(self.source), len(self.target)):  # a class's default, which names no token on either side
            return i if role not in ("bos", "eos", "pad") and key.endswith(("_id", "_index")) else None
        if i not in self.moved and 0 <= i < len(self.source):
            log.warning("The new tokenizer has no %r, so it was dropped from %s.", self.source.label(i), key)
        return self.moved.get(i)

    def _respell(self, value: Any) -> Any:
        """Nested lists whose innermost lists of ids spell phrases."""
        if not isinstance(value, list):
            return value
        if not value or not all(isinstance(i, int) for i in value):
            return [self._respell(part) for part in value]
        if self.source.special[value].any():
            return [self.moved[i] for i in value if i in self.moved]
        return self.target.split(b"".join(self.source.tokens[i] for i in value))


def update_configs(model: PreTrainedModel, ids: TokenIds, embeddings: Embeddings) -> None:
    """Of a model in memory that has been given these embeddings."""
    _update_config(model.config, ids.config(model.config.to_dict(), len(embeddings), declared_tie(model, embeddings)))
    if generation := getattr(model, "generation_config", None):
        model.generation_config = GenerationConfig(**ids.generation_config(generation.to_diff_dict(), len(embeddings)))


def _update_config(config: PreTrainedConfig, values: Json) -> None:
    before = config.to_dict()
    for key, value in values.items():
        if isinstance(getattr(config, key, None), PreTrainedConfig):
            _update_config(getattr(config, key), value)
        elif before.get(key) != value:
            setattr(config, key, value)
