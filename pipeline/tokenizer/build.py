"""The `tokenizer` stage: making the tokenizer, saving and checking it, and its report with what to warn of."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokengraft.pipeline.corpus.folder import FEWEST_HOLDERS
from tokengraft.pipeline.hub.model_config import SPM_FILES
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, write_json
from tokengraft.pipeline.tokenizer.adopt import adopt_tokenizer, with_needed_markers
from tokengraft.pipeline.tokenizer.extend import term_fates
from tokengraft.pipeline.tokenizer.fidelity import check_fidelity
from tokengraft.pipeline.tokenizer.grow import TRADE_FILE
from tokengraft.pipeline.tokenizer.loss_limit import NEXT_TO_NO_SAVING
from tokengraft.pipeline.tokenizer.modes import MODES, check_tokenizers, warn_if_unsuitable
from tokengraft.pipeline.tokenizer.pretokenizers import cuts_at_marks, cuts_digits, digit_groups
from tokengraft.pipeline.tokenizer.prune import warn_of_lost_characters
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token, count_lossy, size_in_bytes
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_DROPPED_REPORTED, _DROPPED_SHOWN = 20, 5


def build_tokenizer(request: Request, source_folder: Path, adopted_folder: Path | None, out: Path) -> Json:
    """Write the target tokenizer into `out`, with the curves that it was chosen from. Returns the report."""
    source, settings = request.source, request.settings
    adopted = load_vocabulary(adopted_folder) if adopted_folder else None
    check_tokenizers(source, adopted, settings, request.for_gguf)
    _check_corpus(request)
    if adopted:
        built = Built(adopt_tokenizer(source, with_needed_markers(source, adopted, source_folder)))
    else:
        built = MODES[settings.mode](request)

    out.mkdir(parents=True, exist_ok=True)
    save_vocabulary(built.target, out)
    if source.translator_class not in SPM_FILES:  # `init` checks those, which have no fast class to compare
        check_fidelity(source_folder, adopted_folder, out, settings)
    if built.curve:
        write_json(out / "curve.json", dict(built.curve))
    if built.trade:
        write_json(out / TRADE_FILE, dict(built.trade))
    return _report(request, built) | ({"sampled": False} if adopted else _report_learning(request, built))


def _check_corpus(request: Request) -> None:
    settings, documents = request.settings, len(set(request.texts.train))
    if settings.parity and len(request.texts.languages) < 2:
        raise InputError("tokenizer.parity needs a corpus of several languages; name them, or turn it off.")
    if settings.mode in ("replace", "extend") and not settings.only_listed and documents < FEWEST_HOLDERS:
        log.warning(
            "A new token must occur in %d documents, so that it gives away no private text, and the corpus leaves "
            "only %d to train on; give more, or set corpus.documents to paragraph or line.",
            *(FEWEST_HOLDERS, documents),
        )


def _report(request: Request, built: Built) -> Json:
    source, target, texts = request.source, built.target, request.texts
    sides = {"source": source, "target": target}

    def compression(named: Mapping[str, Sequence[str]]) -> Json:
        return {
            name: {side: {"bytes_per_token": round(bytes_per_token(sides[side], documents), 3)} for side in sides}
            for name, documents in named.items()
            if documents
        }

    report = _compare(source, target, texts.validation) | built.details
    report |= {"mode": request.settings.mode, "llama_cpp_pretokenizer": llama_cpp_pretokenizer(target.definition)}
    report |= _trace_markers(source, target) | compression({"retain": texts.retain_validation})
    if texts.languages:
        report["languages"] = compression({name: own.validation for name, own in texts.languages.items()})
    return report


def _compare(source: Vocabulary, target: Vocabulary, texts: Sequence[str]) -> Json:
    def described(vocabulary: Vocabulary) -> Json:
        return {
            "family": vocabulary.family,
            "vocab_size": len(vocabulary),
            "bytes_per_token": round(bytes_per_token(vocabulary, texts), 3),
            "lossy_documents": count_lossy(vocabulary, texts),
            "digit_groups": digit_groups(vocabulary),
        }

    before, after = described(source), described(target)
    # A small new vocabulary may just have learned no numbers, under the very rule that the source has.
    same_rule = before["digit_groups"] is None and target.spelling.byte_level and not cuts_digits(target)
    if before["digit_groups"] != after["digit_groups"] and not same_rule:
        log.warning("The two tokenizers group digits differently, which is known to damage arithmetic.")
    # An encoder's own normalizer changes text, and that is how the model has always read it.
    lossy = after["lossy_documents"]
    is_as_before = not source.reads_bytes and target.family == source.family and lossy <= before["lossy_documents"]
    if lossy and not is_as_before:
        dropped = _dropped_characters(target, texts)
        after["dropped_characters"] = dict(dropped.most_common(_DROPPED_REPORTED))
        listed = ", ".join(f"{character!r} × {count}" for character, count in dropped.most_common(_DROPPED_SHOWN))
        log.warning(
            "The target tokenizer changes or drops text in %d of %d validation documents%s.",
            *(lossy, len(texts), f"; it loses {listed}" if listed else ""),
        )
    if target.family == "WordPiece" and source.family != "WordPiece":
        log.warning(
            "WordPiece cannot be lossless: it drops line ends, indentation and the spacing around punctuation, "
            "and every word with a character that it lacks."
        )
    return {"source": before, "target": after}


def _dropped_characters(vocabulary: Vocabulary, texts: Sequence[str]) -> Counter[str]:
    dropped: Counter[str] = Counter()
    for back, text in zip(map(vocabulary.decode, vocabulary.encode(texts)), texts, strict=True):
        if back != text:
            dropped += Counter(text.lstrip(" ")) - Counter(back)
    return dropped


def _trace_markers(source: Vocabulary, target: Vocabulary) -> Json:
    """The source token whose embedding each token with a role gets, if any, and the source's markers left over."""
    shared = match_shared(source, target)
    origins = {target.names[i]: source.names[shared[i]] if shared[i] >= 0 else None for i in target.roles.values()}
    left_over = sorted(source.added.keys() - set(shared.tolist()))
    return {
        "special_tokens": origins,
        "unmapped_markers": [source.names[i] for i in left_over if source.tokens[i].strip()],
    }


def _report_learning(request: Request, built: Built) -> Json:
    """What only a tokenizer that was made from the corpus has."""
    target, texts, settings = built.target, request.texts, request.settings
    used = size_in_bytes(texts.train)
    report: Json = {"requested_size": settings.vocab_size, "training_bytes": used, "sampled": texts.is_sampled}
    if texts.is_sampled:
        log.warning("The tokenizer learned from a sample of %.3g MB; tokenizer.sample_mb sets how much.", used / 1e6)
    if settings.mode == "prune":
        warn_of_lost_characters(request.source, target)
    elif built.curve and built.curve["chosen"] == built.curve["points"][0]["vocab_size"]:
        log.warning("The corpus has too few examples for any new token; give more text, or set tokenizer.vocab_size.")
    if request.terms or settings.words:
        report["terms"] = term_fates(request, target)
    warn_if_unsuitable(request, target)
    if built.trade:
        report["expected_loss"] = built.trade["chosen"]["loss"]
    if request.loss_scale != 1:
        log.warning(
            "A larger vocabulary lost %.1f times what was estimated, so this one is smaller.", request.loss_scale
        )
    delivered = len(target) + built.details.get("pruned", 0)
    if settings.max_loss is not None:
        if built.trade and built.trade["chosen"]["saved"] < NEXT_TO_NO_SAVING:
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
