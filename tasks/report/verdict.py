"""A run's scores in plain words, and what to try next. docs/reports.md gives the thresholds."""

from collections.abc import Iterator

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.task_measures import is_task
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.report.findings import (
    FIRST_TOKENS,
    TIMING_NOISE,
    Finding,
    Tone,
    Verdict,
    relative,
    token_change,
    token_finding,
)
from tokengraft.tasks.report.task_verdict import judge_task

_SLIGHTLY_WORSE, _MUCH_WORSE = 1.05, 1.25
_COPIES = 0.75
"""A model copies if a repeated line costs it less than this share of what fresh text does."""
_ECHO_SLACK = 0.1


def quality_lost(metrics: Json) -> float:
    return metrics["trained"]["bits_per_byte"] / metrics["source"]["bits_per_byte"] - 1


def judge(metrics: Json, workflow: Workflow) -> Verdict:
    if is_task(metrics):
        return judge_task(metrics, workflow)
    measures = (_quality, _floor, _copying, _retention, _speed)
    findings = {"tokens": token_finding(metrics)} | {one.__name__.lstrip("_"): one(metrics) for one in measures}
    quality, amount = findings["quality"], token_change(metrics)
    standing = {"good": "better than", "plain": "about as well as"}.get(quality.tone, "worse than")
    headline = f"The new model needs {amount}, and predicts this text {standing} the source."
    shortcomings = {
        "floor": "does not beat a bigram table",
        "copying": "no longer copies from its context",
        "retention": "has lost much on retained text",
    }
    costs = [words for name, words in shortcomings.items() if findings[name].tone == "bad"]
    costs += ["copies from its context less well"] if findings["copying"].tone == "mixed" else []
    if costs:
        listed = " and ".join(filter(None, [", ".join(costs[:-1]), costs[-1]]))
        headline += f" {'It also' if standing == 'worse than' else 'But it'} {listed}."
    tones = {finding.tone for name, finding in findings.items() if name != "speed"}
    tone: Tone = "good" if tones <= {"good", "plain"} else "mixed"
    tone = "bad" if "bad" in (quality.tone, findings["floor"].tone) else tone
    return Verdict(headline, tone, findings, list(_advise(findings, metrics, workflow)))


def _quality(metrics: Json) -> Finding:
    source, result = metrics["source"], metrics["trained"]
    own, other = result["bits_per_byte"], source["bits_per_byte"]
    low, high = result["change_interval"] or [result["change"]] * 2
    tone: Tone = "good" if high < 0 else "plain" if low <= 0 else "mixed" if own < _MUCH_WORSE * other else "bad"
    detail = f"{own:.3f} {'pseudo-' if result.get('masked') else ''}bits per byte, from {other:.3f}."
    if result["change_interval"]:
        detail += f" The change is {low:+.3f} to {high:+.3f} (95%).".replace("-", "−")
    if budget := metrics.get("budget"):
        detail += f" The budget of {budget['max_loss']:.1%} was {'kept' if budget['kept'] else 'missed'}."
    if "control" in metrics:
        detail += f" The source, trained alike, gets {metrics['control']['bits_per_byte']:.3f}."
    if high > 0 and "segmentation" in result:
        extra = result["segmentation"]["gap"] - source["segmentation"]["gap"]
        detail += f" On short openings, {max(0, extra):.3f} of a rise is only segmentation."
    if result.get("read_only"):
        detail += " That is of each passage's second half, in the old tokens, after its first half as the prompt."
    if result.get("masked"):
        detail += " A masked model's score favours shorter tokens."
    if result["lossy_passages"] or source["lossy_passages"]:
        detail += " A tokenizer drops or changes some of the text, which flatters its score."
    return Finding("Loss against the source", relative(own, other), tone, detail)


def _floor(metrics: Json) -> Finding:
    title, own, floor = "Loss against bigrams", metrics["trained"]["bits_per_byte"], metrics["bigram"]["bits_per_byte"]
    if metrics["trained"].get("masked"):
        return Finding(title, "n/a", "plain", "A masked model sees both sides of a token, and a bigram table one.")
    detail = f"A table of token pairs from the training text gets {floor:.3f}. A model should beat it."
    return Finding(title, relative(own, floor), "good" if own < floor else "bad", detail)


def echo_limit(metrics: Json) -> float | None:
    """Above this cost of a repeated line, copying is lost. None if the source hardly copies."""
    source = metrics["source"]
    if source["echo"] >= _COPIES * source["bits_per_byte"]:
        return None
    return max(_MUCH_WORSE * source["echo"] + _ECHO_SLACK, _COPIES * metrics["trained"]["bits_per_byte"])


def _copying(metrics: Json) -> Finding:
    title, source, result = "Copying", metrics["source"], metrics["trained"]
    if result.get("echo") is None:
        return Finding(title, "n/a", "plain", "It is measured only for models that write text.")
    detail = f"A line's second copy costs {result['echo']:.2f} bits per byte, from {source['echo']:.2f}."
    if (limit := echo_limit(metrics)) is None:
        return Finding(title, "n/a", "plain", f"{detail} The source hardly copies to begin with.")
    if result["echo"] <= _MUCH_WORSE * source["echo"] + _ECHO_SLACK:
        return Finding(title, "kept", "good", detail)
    if result["echo"] <= limit:
        return Finding(title, "weaker", "mixed", detail)
    return Finding(title, "lost", "bad", detail)


def _retention(metrics: Json) -> Finding:
    title, source, result = "Loss on retained text", metrics["source"].get("retain"), metrics["trained"].get("retain")
    if not (source and result):
        return Finding(title, "n/a", "plain", "Set corpus.retain to measure what the model forgets.")
    own, other = result["bits_per_byte"], source["bits_per_byte"]
    tone: Tone = "good" if own <= _SLIGHTLY_WORSE * other else "mixed" if own <= _MUCH_WORSE * other else "bad"
    longer = source["bytes_per_token"] / result["bytes_per_token"]
    detail = f"{own:.3f} bits per byte, from {other:.3f}. That text takes {longer:.2f}× the tokens."
    return Finding(title, relative(own, other), tone, detail)


def speed_up(metrics: Json, kind: str = "generation") -> float | None:
    """None unless both models were timed on one kind of device."""
    source, result = metrics["source"].get("speed"), metrics["trained"].get("speed")
    key = f"{kind}_bytes_per_second"
    is_comparable = source and result and source["device"] == result["device"] and source[key]
    return result[key] / source[key] if is_comparable else None


def _speed(metrics: Json) -> Finding:
    title, writing, reading = "Writing speed", speed_up(metrics), speed_up(metrics, "prefill")
    if writing is None or reading is None:
        why = "The models were timed on different devices." if "speed" in metrics["trained"] else "It writes no text."
        return Finding(title, "n/a", "plain", why)
    tone: Tone = "good" if writing > TIMING_NOISE else "plain" if writing * TIMING_NOISE > 1 else "mixed"
    device = metrics["trained"]["speed"]["device"]
    return Finding(
        title, f"{writing:.1f}×", tone, f"Reading: {reading:.1f}×. Short timings in bytes a second, on {device}."
    )


def _advise(findings: dict[str, Finding], metrics: Json, workflow: Workflow) -> Iterator[tuple[str, Json]]:
    weak = {name for name, finding in findings.items() if finding.tone in ("mixed", "bad")}
    train, mode = workflow.train, workflow.tokenizer.mode

    if weak & {"quality", "floor", "copying"}:
        if train.tokens and metrics["trained"]["bits_per_byte"] >= metrics["init"]["bits_per_byte"]:
            yield "Training did not help, so lower its rate.", {"train.learning_rate": train.learning_rate / 4}
        else:
            reason = "Train for longer." if train.tokens else "Train the new rows."
            yield reason, {"train.tokens": max(FIRST_TOKENS, 8 * train.tokens)}
        if workflow.init.method not in ("fitted", "auto") and mode != "prune":
            yield "Start from rows that are fitted to the model.", {"init.method": "fitted"}
    if "quality" in weak and mode == "extend" and workflow.tokenizer.is_priced and not metrics["trained"].get("masked"):
        spent = 1 if workflow.tokenizer.max_loss is None else workflow.tokenizer.max_loss
        if budget := round(min(quality_lost(metrics), spent) / 2, 3):
            yield "Add only the tokens that cost the model least.", {"tokenizer.max_loss": budget}
    if "copying" in weak and not train.repeated_spans:
        yield "Rehearse copying in training.", {"train.repeated_spans": 0.5}
    if "retention" in weak and not workflow.tokenizer.read_only:
        if (share := workflow.corpus.retain_share) < 0.3:
            yield "Give retained text a larger share.", {"corpus.retain_share": round(share + 0.2, 2)}
        if mode == "replace":
            settings: Json = {"tokenizer.mode": "extend"} | (
                {"tokenizer.vocab_size": "auto"} if workflow.tokenizer.size else {}
            )
            settings |= {"tokenizer.algorithm": "bpe"} if workflow.tokenizer.algorithm != "bpe" else {}
            yield "Keep the old tokens and their rows, and add to them.", settings
    if "tokens" in weak and mode != "adopt":
        if workflow.tokenizer.size:
            yield "Let the compression curve choose the size.", {"tokenizer.vocab_size": "auto"}
        elif mode != "prune" and workflow.tokenizer.algorithm == "bpe" and not workflow.tokenizer.supertokens:
            yield "Let tokens span words.", {"tokenizer.supertokens": "true"}
    if (
        findings["quality"].tone == "good"
        and train.tokens
        and not ("control" in metrics or workflow.tokenizer.read_only)
    ):
        yield "See how much of the gain the same training gives the source.", {"eval.control": "true"}
    if findings["quality"].tone == "plain" and isinstance(passages := workflow.eval.passages, int):
        yield "Score more text, to tell the two models apart.", {"eval.passages": 4 * passages}
