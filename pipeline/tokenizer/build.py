"""The `tokenizer` stage."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.hub.model_config import folder_kind, prompts_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.adopt import adopt_tokenizer, with_needed_markers
from tokengraft.pipeline.tokenizer.extend import extend_tokenizer, listed_fates
from tokengraft.pipeline.tokenizer.fidelity import check_fidelity
from tokengraft.pipeline.tokenizer.grow import TRADE_FILE
from tokengraft.pipeline.tokenizer.mixture import sample_texts, size_in_bytes, warn_of_few_documents
from tokengraft.pipeline.tokenizer.plan import check_tokenizers
from tokengraft.pipeline.tokenizer.pretokenizers import cuts_at_marks
from tokengraft.pipeline.tokenizer.prune import prune_tokenizer, warn_of_lost_characters
from tokengraft.pipeline.tokenizer.replace import replace_tokenizer
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.tokenizer.statistics import (
    KNOWN_BELOW_SAVING,
    WORTHWHILE_SAVING,
    compare_by_text,
    compare_tokenizers,
    saving,
    trace_markers,
)
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_WORTH_SAVING = 0.01
MODES = {"replace": replace_tokenizer, "extend": extend_tokenizer, "prune": prune_tokenizer}


def build_tokenizer(
    source_folder: Path,
    adopted_folder: Path | None,
    texts: CorpusSample,
    settings: TokenizerSettings,
    out: Path,
    retain_share: float = 0.0,
    for_gguf: bool = False,
    seed: int = 0,
    surprisal: Surprisal | None = None,
    terms: Sequence[str] = (),
) -> Json:
    """Write the target tokenizer into `out`, and the curve of an automatic size. Returns the report."""
    request = request_for(source_folder, texts, settings, retain_share, for_gguf, seed, surprisal, terms)
    source = request.source
    adopted = load_vocabulary(adopted_folder) if adopted_folder else None
    check_tokenizers(source, adopted, settings, for_gguf)
    if settings.parity and len(texts.languages) < 2:
        raise InputError("tokenizer.parity needs a corpus of several languages; name them, or turn it off.")
    if settings.mode in ("replace", "extend") and not settings.only_listed:
        warn_of_few_documents(texts)
    if adopted:
        built = Built(adopt_tokenizer(source, with_needed_markers(source, adopted, source_folder)))
    else:
        built = MODES[settings.mode](request)

    out.mkdir(parents=True, exist_ok=True)
    save_vocabulary(built.target, out)
    check_fidelity(source_folder, adopted_folder, out, settings)
    if built.curve:
        write_json(out / "curve.json", built.curve)
    if built.trade:
        write_json(out / TRADE_FILE, built.trade)
    return _report(request, built)


def request_for(
    folder: Path,
    texts: CorpusSample,
    settings: TokenizerSettings,
    retain_share: float,
    for_gguf: bool,
    seed: int,
    surprisal: Surprisal | None,
    terms: Sequence[str],
) -> Request:
    source, config = load_vocabulary(folder), read_json(folder / "config.json")
    sample = sample_texts(texts, settings.sample_mb * 1e6, seed)
    kind, prompts = folder_kind(folder) or "causal", prompts_of(folder)
    return Request(source, sample, settings, config, retain_share, for_gguf, seed, surprisal, kind, prompts, terms)


def _report(request: Request, built: Built) -> Json:
    source, target, texts, settings = request.source, built.target, request.texts, request.settings
    report = compare_tokenizers(source, target, texts.validation) | built.details
    report |= {"mode": settings.mode, "llama_cpp_pretokenizer": llama_cpp_pretokenizer(target.definition)}
    report |= trace_markers(source, target)
    report |= compare_by_text(source, target, {"retain": texts.retain_validation})
    if texts.languages:
        held_out = {name: language.validation for name, language in texts.languages.items()}
        report["languages"] = compare_by_text(source, target, held_out)
    if settings.mode == "adopt":
        return report | {"sampled": False}

    used = size_in_bytes(texts.train)
    report |= {"requested_size": settings.vocab_size, "training_bytes": used, "sampled": texts.is_sampled}
    if report["sampled"]:
        log.warning("The tokenizer learned from a sample of %.3g MB; tokenizer.sample_mb sets how much.", used / 1e6)
    if built.curve and settings.mode != "prune" and built.curve["chosen"] == built.curve["points"][0]["vocab_size"]:
        log.warning("The corpus has too few examples for any new token; give more text, or set tokenizer.vocab_size.")
    if request.terms or settings.words:
        report["terms"] = listed_fates(request, target)
    _warn_if_unrewarding(request, target)
    if settings.mode == "prune":
        warn_of_lost_characters(source, target)
    delivered = len(target) + built.details.get("pruned", 0)
    if built.trade:
        report["expected_loss"] = built.trade["chosen"]["loss"]
    if settings.max_loss is not None:
        if built.trade and built.trade["chosen"]["saved"] < _WORTH_SAVING:
            log.warning("Within tokenizer.max_loss almost no tokens can be saved; raise it.")
    elif settings.size is not None and delivered != settings.size:
        log.warning("The corpus allows %d tokens, not the %d asked for.", delivered, settings.size)
    if cuts_at_marks(target, texts.train):
        preset = "qwen35" if request.for_gguf else "marks"
        fix = f"set tokenizer.pretokenizer to {preset}" if settings.mode != "prune" else "mode extend can mend that"
        log.warning(
            "The source's pre-tokenizer cuts this text's words at combining marks, which caps the gain; %s.", fix
        )
    return report


def _warn_if_unrewarding(request: Request, target: Vocabulary) -> None:
    settings, source = request.settings, request.source
    if settings.mode == "prune" or settings.only_listed or settings.max_loss is not None:
        return
    saved = saving(source, target, request.texts.validation)
    if saved < WORTHWHILE_SAVING:
        log.warning(
            "The new tokenizer saves %.0f%% of the tokens, which is seldom worth the quality that new rows cost. "
            "For a smaller model with its own rows, set tokenizer.mode to prune.",
            100 * max(saved, 0),
        )
    if settings.mode == "replace" and source.is_chat and request.kind == "causal":
        if settings.size:  # with no size, the forecast has said so
            log.warning("replace will make this chat model follow instructions worse; tokenizer.mode: auto keeps that.")
    elif settings.mode == "replace" and settings.size and WORTHWHILE_SAVING <= saved < KNOWN_BELOW_SAVING:
        log.warning("The source has many of this text's words, so extend may lose less.")
