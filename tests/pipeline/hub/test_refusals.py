"""Models that no transplant can serve are refused from their small files, for the true reason."""

import pytest
import tiny
import transformers
from grafting import edit_json
from running import invoke

from tokengraft.pipeline.checkpoint.layout import check_model
from tokengraft.pipeline.hub.repository import pin_model
from tokengraft.pipeline.system.errors import InputError


def published(folder, tokenizer, architecture, tokenizer_class=None):
    """Without weights."""
    config = getattr(transformers, architecture).config_class(architectures=[architecture])
    config.save_pretrained(tiny.save(folder, tokenizer))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    return folder


@pytest.mark.parametrize(
    ("architecture", "tokenizer_class", "reason"),
    [
        ("NllbMoeForConditionalGeneration", "NllbTokenizer", "is a translation model"),
        ("MBartForSequenceClassification", "MBart50TokenizerFast", "kept only for a model that translates"),
        ("MBartForConditionalGeneration", None, "is a translation model"),
        ("PLBartForConditionalGeneration", None, "is a translation model"),
        ("WhisperForConditionalGeneration", "WhisperTokenizer", "writes from sound"),
        ("WhisperForCausalLM", "WhisperTokenizer", "writes from sound"),
    ],
)
def test_a_run_is_refused_at_once(tmp_path, source_tokenizer, corpus_file, architecture, tokenizer_class, reason):
    folder = published(tmp_path / "model", source_tokenizer, architecture, tokenizer_class)
    result = invoke("run", "--model", folder, "--corpus", corpus_file, "--outputs", tmp_path / "o")
    assert result.exit_code == 2 and reason in " ".join(result.stderr.split())
    assert not list(tmp_path.rglob("*.parquet"))


def test_an_mbart_without_language_codes_is_taken(tmp_path, source_tokenizer):
    folder = published(tmp_path, source_tokenizer, "MBartForConditionalGeneration", "BarthezTokenizer")
    check_model(folder)
    assert "save its weights" in pin_model(str(folder), "model").problem


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("BlenderbotForConditionalGeneration", "does not say how its decoder reads"),
        ("Pix2StructForConditionalGeneration", "no text-generation model that reads text alone"),
    ],
)
def test_other_encoder_decoders_are_not_told_to_upgrade(tmp_path, source_tokenizer, architecture, reason):
    with pytest.raises(InputError, match=reason):
        check_model(published(tmp_path, source_tokenizer, architecture))
