"""What an extension would cost the model, for each share of tokens that it saves."""

from collections.abc import Sequence
from pathlib import Path

from tokengraft.pipeline.audit.advice import NEW_TOKENS, extension_start, split_for_trial
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.hub.model_config import is_bf16
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.surprisal import choose_start, measure_surprisal
from tokengraft.pipeline.tokenizer.grow import Pricing, grow_by_price
from tokengraft.pipeline.tokenizer.mixture import Mixture
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def price_extension(folder: Path, source: Vocabulary, texts: Sequence[str]) -> list[Json]:
    """The points of a tokenizer stage's curve."""
    train, held_out = split_for_trial(texts)
    model = load_model(folder, Runtime.choose(stored_in_bf16=is_bf16(read_json(folder / "config.json"))))
    source = source.starting_with(choose_start(model, source, held_out)["text"])
    surprisal = measure_surprisal(model, source, train, held_out, TokenizerSettings().priced_tokens)
    mixture, size = Mixture([train], held_out=held_out), len(source) + NEW_TOKENS["extend"]
    trade = grow_by_price(extension_start(source, train), mixture, size, Pricing(source, surprisal)).trade
    return trade["points"] if trade else []
