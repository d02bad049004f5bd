"""The `tokenizer` stage."""

import logging
from pathlib import Path

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.pipeline.teacher.passages import Surprisal
from tokengraft.pipeline.tokenizer.adopt import adopt_tokenizer
from tokengraft.pipeline.tokenizer.extend import extend_tokenizer
from tokengraft.pipeline.tokenizer.fidelity import check_fidelity
from tokengraft.pipeline.tokenizer.mixture import sample_texts, size_in_bytes
from tokengraft.pipeline.tokenizer.order import Made, Order
from tokengraft.pipeline.tokenizer.plan import check_tokenizers
from tokengraft.pipeline.tokenizer.pretokenizers import is_mark_heavy, keeps_marks
from tokengraft.pipeline.tokenizer.prune import prune_tokenizer
from tokengraft.pipeline.tokenizer.replace import replace_tokenizer
from tokengraft.pipeline.tokenizer.statistics import compare_by_text, compare_tokenizers, trace_markers
from tokengraft.pipeline.tokenizer.trade import TRADE_FILE
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer

log = logging.getLogger(__name__)

CURVE_FILE = "curve.json"
_WORTH_SAVING = 0.01
_MODES = {"replace": replace_tokenizer, "extend": extend_tokenizer, "prune": prune_tokenizer}


def build_tokenizer(
    source_folder: Path,
    adopted_folder: Path | None,
    texts: CorpusSample,
    workflow: Workflow,
    out: Path,
    surprisal: Surprisal | None = None,
) -> Json:
    """Write the target tokenizer into `out`, and the curve of an automatic size. Returns the report."""
    settings = workflow.tokenizer
    source = load_vocabulary(source_folder)
    adopted = load_vocabulary(adopted_folder) if adopted_folder and settings.mode == "adopt" else None
    check_tokenizers(source, adopted, workflow)
    if settings.parity and len(texts.languages) < 2:
        raise InputError("tokenizer.parity needs a corpus of several languages; name them, or turn it off.")
    sample = sample_texts(texts, settings.sample_mb * 1e6, workflow.seed)
    config = read_json(source_folder / "config.json")
    for_gguf = "gguf" in workflow.export
    order = Order(source, sample, settings, config, workflow.corpus.retain_share, for_gguf, workflow.seed, surprisal)
    made = Made(adopt_tokenizer(source, adopted)) if adopted else _MODES[settings.mode](order)

    out.mkdir(parents=True, exist_ok=True)
    save_vocabulary(made.target, out)
    check_fidelity(source_folder, adopted_folder if adopted else None, out, settings)
    if made.curve:
        write_json(out / CURVE_FILE, made.curve)
    if made.trade:
        write_json(out / TRADE_FILE, made.trade)
    return _report(order, made, size_in_bytes(texts.train))


def _report(order: Order, made: Made, given_bytes: int) -> Json:
    source, target, texts, settings = order.source, made.target, order.texts, order.settings
    report = compare_tokenizers(source, target, texts.validation) | made.details
    report |= {"mode": settings.mode, "llama_cpp_pretokenizer": llama_cpp_pretokenizer(target.definition)}
    report |= trace_markers(source, target)
    report |= compare_by_text(source, target, {"retain": texts.retain_validation})
    if texts.languages:
        held_out = {name: language.validation for name, language in texts.languages.items()}
        report["languages"] = compare_by_text(source, target, held_out)
    if settings.mode == "adopt":
        return report | {"sampled": False}

    used = size_in_bytes(texts.train)
    report |= {"requested_size": settings.vocab_size, "training_bytes": used, "sampled": used < given_bytes}
    if report["sampled"]:
        log.warning("The tokenizer learned from a sample of %.3g MB; tokenizer.sample_mb sets how much.", used / 1e6)
    if made.curve and settings.mode != "prune" and made.curve["chosen"] == made.curve["points"][0]["vocab_size"]:
        log.warning("The corpus has too few examples for any new token; give more text, or set tokenizer.vocab_size.")
    if settings.mode == "replace" and source.options.get("chat_template"):
        log.warning(
            "If this is a chat model, a short run will not bring its instruction following back; extend keeps it."
        )
    delivered = len(target) + made.details.get("pruned", 0)
    if made.trade:
        report["expected_loss"] = made.trade["chosen"]["loss"]
    if settings.max_loss is not None:
        if made.trade and made.trade["chosen"]["saved"] < _WORTH_SAVING:
            log.warning("Within tokenizer.max_loss almost no tokens can be saved; raise it.")
    elif settings.size is not None and delivered != settings.size:
        log.warning("The corpus allows %d tokens, not the %d asked for.", delivered, settings.size)
    if (
        target.spelling.byte_level
        and not keeps_marks(target.definition["pre_tokenizer"])
        and is_mark_heavy(texts.train)
    ):
        preset = "qwen35" if order.for_gguf else "marks"
        mend = f"set tokenizer.pretokenizer to {preset}" if settings.mode != "prune" else "mode extend can mend that"
        log.warning(
            "The source's pre-tokenizer cuts this text's words at combining marks, which caps the gain; %s.", mend
        )
    return report
