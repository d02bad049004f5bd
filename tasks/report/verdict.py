"""A run's checks in plain words, and what to try next. Whether it passes is for the checks alone to say."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.checks import Check, check_run, failures, quality_lost, tokens_saved
from tokengraft.pipeline.evaluate.task_measures import TITLES, headline, is_task
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.report.findings import Finding, Tone, findings_of

Advice = tuple[str, Json]
"""A reason, and the settings to try."""

_FIRST_TOKENS = 16384


@dataclass(frozen=True)
class Verdict:
    headline: str
    checks: list[Check]
    findings: list[Finding]
    advice: list[Advice]
    """The likeliest to help comes first. Empty if the run passes."""

    @property
    def tone(self) -> Tone:
        return "bad" if failures(self.checks) else "good"


def judge(metrics: Json, workflow: Workflow, tokenizers: Json) -> Verdict:
    """`tokenizers` is the report of that stage."""
    checks = check_run(metrics, workflow)
    failed = {one.name for one in failures(checks)}
    advice = [
        (reason, settings | ({"train.from": "null"} if workflow.train.origin and _changes_tokens(settings) else {}))
        for reason, settings in _advise(failed, metrics, workflow, tokenizers)
    ]
    return Verdict(_headline(metrics), checks, findings_of(metrics, checks), advice)


def _changes_tokens(settings: Json) -> bool:
    return any(key.startswith("tokenizer.") for key in settings)


def _headline(metrics: Json) -> str:
    source, result, saved = metrics["source"], metrics["trained"], tokens_saved(metrics)
    tokens = f"{abs(saved):.0%} {'fewer' if saved > 0 else 'more'} tokens" if abs(saved) >= 0.005 else "as many tokens"
    if is_task(metrics):
        figure = result["agreement"][main := headline(metrics)]
        keeps = f"a cosine of {figure:.3f} to the source" if main == "cosine" else f"{figure:.1%} of {TITLES[main]}"
        share = result["parameters"] / source["parameters"]
        return f"The new model has {share:.0%} of the parameters, needs {tokens}, and gives {keeps}."
    low, high = result["change_interval"] or [result["change"]] * 2
    amount = f"{abs(quality_lost(metrics)):.1%}"
    standing = f"{amount} better than" if high < 0 else "about as well as" if low <= 0 else f"{amount} worse than"
    return f"The new model needs {tokens}, and predicts this text {standing} the source."


def _advise(failed: set[str], metrics: Json, workflow: Workflow, tokenizers: Json) -> Iterator[Advice]:
    tokenizer, train = workflow.tokenizer, workflow.train
    old, new = (tokenizers[side]["vocab_size"] for side in ("source", "target"))
    if is_worse := failed & {"loss", "beyond", "copying", "generation", "retention"}:
        if tokenizer.mode == "replace":
            extension = {"tokenizer.mode": "extend"} | ({"tokenizer.vocab_size": "auto"} if tokenizer.size else {})
            extension |= {"tokenizer.algorithm": "bpe"} if tokenizer.algorithm != "bpe" else {}
            yield "Keep the old tokens and their embeddings, and add to them.", extension
        if workflow.init.method not in ("fitted", "auto") and tokenizer.mode != "prune":
            yield "Start from embeddings that are fitted to the model.", {"init.method": "fitted"}
        if tokenizer.mode == "prune" and new < old:
            yield (
                "Keep more tokens.",
                {"tokenizer.mode": "prune", "tokenizer.vocab_size": min(2 * new, (old + new) // 2)},
            )
        elif not train.tokens:
            yield "Train the new embeddings.", {"train.tokens": _FIRST_TOKENS}
        if tokenizer.mode == "extend" and not tokenizer.only_listed and (fewer := (new - old) // 3):
            yield "Add fewer tokens.", {"tokenizer.vocab_size": old + fewer}
    if "retention" in failed and not tokenizer.read_only and (share := workflow.corpus.retain_share) < 0.3:
        yield "Give retained text a larger share.", {"corpus.retain_share": round(share + 0.2, 2)}
    if is_worse and train.tokens:
        if not is_task(metrics) and metrics["trained"]["bits_per_byte"] >= metrics["init"]["bits_per_byte"]:
            yield "Training did not help, so lower its rate.", {"train.learning_rate": train.learning_rate / 4}
        else:
            yield "Train for longer.", {"train.tokens": max(_FIRST_TOKENS, 8 * train.tokens)}
        if is_task(metrics) and train.body == "frozen":
            yield "Let the body learn too.", {"train.body": "full", "train.body_start": 0}
    if "copying" in failed and train.tokens and not train.repeated_spans:
        yield "Rehearse copying in training.", {"train.repeated_spans": 0.5}
    if "saving" in failed and tokenizer.mode != "adopt":
        spans = tokenizer.mode == "replace" or tokenizers["source"].get("family") == "byte-level BPE"
        spans = spans and not (tokenizer.words_file or "gguf" in workflow.export)
        if tokenizer.size and not (tokenizer.words or tokenizer.words_file):
            yield "Let the compression curve choose the size.", {"tokenizer.vocab_size": "auto"}
        elif tokenizer.max_loss is not None:
            yield "Allow more loss.", {"tokenizer.max_loss": min(0.5, 2 * tokenizer.max_loss) or 0.02}
        elif spans and tokenizer.mode != "prune" and tokenizer.algorithm == "bpe" and not tokenizer.supertokens:
            yield "Let tokens span words.", {"tokenizer.supertokens": "true"}
