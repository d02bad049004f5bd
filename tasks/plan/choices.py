"""What a run chooses once its mode is settled: its budget, and what to change if the model loses too much.

Each choice gives a new plan, whose steps are those of any run with the same numbers. The record keeps the choices, so
the artifacts that led to them may go.
"""

from dataclasses import replace
from pathlib import Path

from tokengraft.pipeline.config.stages import FEWEST_TOKENS
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.resources.budget import Budget, default_budget
from tokengraft.pipeline.system.hardware import gpu_memories
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.steps.init import source_config
from tokengraft.tasks.steps.step import OPERATIONAL
from tokengraft.tasks.store.artifacts import read_manifest
from tokengraft.tasks.store.run_record import Retries, RunRecord

_DECIDE_THE_BUDGET = ("model", "corpus", "tokenizer", "translation", "train")
_BYTES_PER_TOKEN = 4


def with_stored_choices(plan: Plan, record: RunRecord, asked: Workflow) -> Plan:
    """Those that were made for the same settings and inputs. Another device or number of processes keeps them."""
    stored, retries, inputs = record.inputs, record.inputs.retries, plan.inputs
    before = _behind_budget(record.workflow, stored.fingerprints)
    if stored.tokens and before == _behind_budget(asked, inputs.fingerprints):
        plan = _with_budget(plan, Budget(stored.tokens // (1 + retries.is_doubled), "this run began with that many"))
    if (origin := inputs.workflow.train.origin) and inputs.workflow.tokenizer.loss_limit is not None:
        # It must come to that model's vocabulary.
        made = read_manifest(Path(origin)).get("ingredients")
        scale = made["settings"].get("loss_scale", 1.0) if made else 1.0
        return _with_retries(plan, Retries(loss_scale=retries.loss_scale if "train.from" in inputs.missing else scale))
    if retries.reasons and retries.first_try == _first_try(plan) and (plan.inputs.may_double or not retries.is_doubled):
        return _with_retries(plan, retries)
    return plan


def with_new_choices(plan: Plan, may_measure: bool) -> Plan:
    """As far as what is built allows. Only `train.minutes` needs the device's speed measured, and so torch."""
    minutes = plan.inputs.workflow.train.minutes
    if plan.is_budget_due and (may_measure or not minutes) and (made := plan.result("tokenizer")):
        report, text = made.report, plan.result("corpus")
        size, text_bytes = report["target"]["vocab_size"], text.report["train"]["bytes"] if text else 0
        tokens = text_bytes / max(1, report["target"]["bytes_per_token"])
        plan = _with_budget(plan, choose_budget(plan, size, report.get("added", size), tokens))
    while True:
        if reason := plan.doubling():
            plan = _retried(plan, reason, is_doubled=True)
        elif ruling := plan.shrinking():
            plan = _retried(plan, ruling["says"], loss_scale=ruling["next_scale"])
        else:
            return plan


def choose_budget(plan: Plan, size: int, new_tokens: int, corpus_tokens: float) -> Budget:
    """For a vocabulary of `size`."""
    inputs, workflow = plan.inputs, plan.inputs.workflow
    if minutes := workflow.train.minutes:
        return Budget(_tokens_in_minutes(plan, size, minutes), f"they take about {minutes:g} min on this device")
    if workflow.translation.like:  # the backbone learns too, so the pairs and the device are the only limits
        pairs = plan.text.parallel and plan.artifact(plan.text.parallel)
        new_tokens, corpus_tokens = size, pairs.report["bytes"] / _BYTES_PER_TOKEN if pairs else corpus_tokens
    elif inputs.pin("model").is_task_model or workflow.tokenizer.mode == "prune":
        return Budget(FEWEST_TOKENS, "that is the default for a task model, and after pruning")
    cost, on_gpu = ModelCost.of(source_config(inputs)), bool(gpu_memories(workflow.device))
    return default_budget(cost, workflow.train, on_gpu, inputs.precision, new_tokens, corpus_tokens)


def _tokens_in_minutes(plan: Plan, size: int, minutes: float) -> int:
    from tokengraft.pipeline.checkpoint.architecture import skeleton
    from tokengraft.pipeline.resources.estimate import Machine, multiply_adds_per_second, tokens_within
    from tokengraft.pipeline.system.runtime import Runtime

    inputs, workflow = plan.inputs, plan.inputs.workflow
    speed = multiply_adds_per_second(Runtime.choose(workflow.device, inputs.precision))
    teacher = skeleton(inputs.folder("train.teacher", "tokenizer")).num_parameters() if workflow.train.teacher else 0
    model, machine = (
        skeleton(inputs.folder("model", "tokenizer")),
        Machine.here(workflow.device, plan.store.outputs, speed),
    )
    steps = [step.name for step in plan.steps_of("train") if plan.awaits_budget(step)]
    return tokens_within(60 * minutes, steps, model, workflow, size, teacher, machine)


def _with_budget(plan: Plan, budget: Budget) -> Plan:
    inputs = plan.inputs
    return plan.given(replace(inputs, workflow=inputs.workflow.with_tokens(budget.tokens), budget_reason=budget.reason))


def _with_retries(plan: Plan, retries: Retries) -> Plan:
    if retries.is_doubled and not plan.inputs.retries.is_doubled:
        plan = _with_budget(plan, Budget(2 * plan.inputs.workflow.train.tokens, "half as many were too few"))
    return plan.given(replace(plan.inputs, retries=retries))


def _retried(plan: Plan, reason: str, **changes: float) -> Plan:
    before = plan.inputs.retries
    said = {"first_try": before.first_try or _first_try(plan), "reasons": [*before.reasons, reason]}
    again = _with_retries(plan, retries := before.model_copy(update=said | changes))
    given_up = (plan.artifact(step) for step in plan.steps.values() if plan.identity(step) not in again.identities)
    spent = before.cpu_seconds + sum(found.manifest["cpu_seconds"] for found in given_up if found)
    return _with_retries(again, retries.model_copy(update={"cpu_seconds": spent}))


def _behind_budget(workflow: Workflow, fingerprints: dict[str, str]) -> list[object]:
    settings = {key: value for key, value in workflow.select(*_DECIDE_THE_BUDGET).items() if key not in OPERATIONAL}
    return [settings, {key: value for key, value in fingerprints.items() if key.startswith(_DECIDE_THE_BUDGET)}]


def _first_try(plan: Plan) -> str | None:
    """All that its loss depends on. Forcing a step is no part of that."""
    unforced = Plan(plan.inputs, plan.store, {})
    return unforced.recipe(unforced.validation) if unforced.validation else None
