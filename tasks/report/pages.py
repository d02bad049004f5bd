"""The page of a run, and the page that compares several."""

import base64
import hashlib
import os
import shlex
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.checks import outcome
from tokengraft.pipeline.evaluate.metrics import MODELS, is_task, quality_lost, score_table, tokens_saved
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.grow import TRADE_FILE
from tokengraft.pipeline.train.spec import LOSSES
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.tasks.report import charts
from tokengraft.tasks.report.comparison import as_typed, compare_runs, table_of
from tokengraft.tasks.report.findings import Verdict, judge
from tokengraft.tasks.report.tokens import Stretch, TokenUsage, compression_curve, readable, remaining_loss, token_table
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.runs.states import format_bytes, format_seconds
from tokengraft.tasks.steps.evaluate import WRITTEN
from tokengraft.tasks.store.artifacts import PAGE, Store

_PACKAGE = "tokengraft.tasks.report"
_SHADES = 5
_MOST_CURVES = 12


def write_run_page(record: Record) -> Path:
    metrics, stages = record.metrics, record.description["stages"]
    is_trained = bool(record.workflow.train.tokens)
    models = {name: title for name, title in MODELS.items() if name in metrics and (is_trained or name != "init")}
    defaults = Workflow(model=record.workflow.model).select(*Workflow.types_by_key())
    settings = record.workflow.select(*Workflow.types_by_key())
    content = {
        "name": record.name,
        "workflow": record.workflow,
        "settings": {key: as_typed(value) for key, value in settings.items() if value != defaults.get(key)},
        "description": record.description,
        "metrics": metrics,
        "models": models,
        "scores": score_table(metrics, list(models), details=True) if metrics else {},
        "verdict": _verdict(record),
        "generated": record.read("eval", WRITTEN),
        "warnings": [(stage, note) for stage in stages for note in stages[stage]["notes"]],
        "is_trained": is_trained,
        "spent": record.read("train").get("tokens", record.workflow.train.budget),
        "retries": record.outcome.inputs.retries.reasons,
        "tokenizers": record.read("tokenizer"),
        "init": record.read("init"),
        "is_task": record.source_pin.is_task_model and not record.artifact("pairs"),
        "training": _training_chart(record) if is_trained else None,
        "origins": {stage: _origin(record, stage) for stage in stages},
        "tokens": _about_tokens(record, is_trained),
    }
    return _write("run.html", content, record.store, record.folder / PAGE)


def write_comparison_page(records: list[Record], title: str, path: Path) -> Path:
    comparison, by_name = compare_runs(records), {record.name: record for record in records}
    runs: list[Json] = []
    for number, row in enumerate(comparison["runs"], 1):
        page = (record := by_name[row["name"]]).folder / PAGE
        link = quote(os.fsencode(os.path.relpath(page, path.parent))) if page.exists() else None
        runs.append({**row, "number": number, "link": link, "verdict": _verdict(record)})
    groups: list[Json] = []
    for group in dict.fromkeys(row["group"] for row in runs if row["group"]):
        rows = [run for run in runs if run["group"] == group]
        losses = {row["number"]: by_name[row["name"]].read("train", LOSSES) for row in rows[:_MOST_CURVES]}
        # A distillation loss has no place among bits per byte.
        curves = {number: own for number, own in losses.items() if "training_bits_per_byte" in own}
        trade_off = None if "parameter_share" in rows[0]["scores"] else charts.trade_off_chart(rows)
        groups.append({"rows": rows, "trade_off": trade_off, "curves": curves and charts.curves_chart(curves)})
    header, cells, numeric = table_of(comparison)
    table = {"header": header, "cells": cells, "numeric": numeric}
    content = {**comparison, **table, "name": title, "runs": runs, "groups": groups}
    return _write("comparison.html", content, records[0].store, path)


def _verdict(record: Record) -> Verdict | None:
    if not record.metrics:
        return None
    return judge(record.metrics, record.workflow, record.read("tokenizer"), record.read("train"))


def _training_chart(record: Record) -> charts.Chart | None:
    if not (losses := record.read("train", LOSSES)):
        return None
    if "training_divergence" in losses:
        label = "KL from the teacher" if record.workflow.tokenizer.read_only else "distillation loss"
        return charts.distillation_chart(losses, label)
    control, kept_step = record.read("train:control", LOSSES), record.read("train").get("kept_step", 0)
    # A translation model is tested in one direction and validated in all, so the two do not compare.
    return charts.training_chart(losses, control, {} if is_task(record.metrics) else record.metrics, kept_step)


def _about_tokens(record: Record, is_trained: bool) -> Json | None:
    if not (made := record.artifact("tokenizer")):
        return None
    usage = TokenUsage(record, load_vocabulary(made.folder))
    curve, loss = compression_curve(usage), remaining_loss(usage)
    trade, metrics = record.read("tokenizer", TRADE_FILE), record.metrics
    plan = trade["chosen"] if record.workflow.tokenizer.plans_for_speed else None
    measured = (tokens_saved(metrics), quality_lost(metrics)) if metrics and trade else None
    return {
        "merge_cost": charts.merge_cost_chart(trade, measured) if trade and not plan else None,
        "speed": plan and charts.speed_chart(trade),
        "plan": plan,
        "has_source": usage.source is not None,
        "sentences": usage.sentences(),
        "cuts": usage.cuts,
        "curve": curve,
        "compression": charts.compression_chart(curve) if curve else None,
        "loss": loss,
        "frequency": charts.frequency_chart(loss["by_frequency"], is_trained) if loss else None,
        "sample_bytes": sum(len(text.encode()) for text in usage.sample),
        "table": token_table(usage),
    }


def _origin(record: Record, stage: str) -> str:
    """Which run's command built the stage's steps."""
    builders = {found.manifest["built_by"]["run"] for found in record.steps_of(stage).values()}
    others = ", ".join(sorted(builders - {record.name}))
    if record.name in builders:
        return f"partly cached from {others}" if others else "built for this run"
    return others and f"cached from {others}"


def _stripes(stretch: Stretch) -> str:
    """A CSS background with a stripe for each token, as wide as its share of the bytes."""
    if len(stretch.tokens) == 1:
        return f"var(--t{stretch.first % _SHADES})"
    size, done, stops = sum(map(len, stretch.tokens)), 0, []
    for place, token in enumerate(stretch.tokens, stretch.first):
        stops.append(f"var(--t{place % _SHADES}) {done / size:.0%} {(done + len(token)) / size:.0%}")
        done += len(token)
    return f"linear-gradient(90deg, {', '.join(stops)})"


def _finalize(value: Any) -> Any:
    """Every string that a template prints, before it is escaped."""
    return readable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    """It keeps the compiled templates, for a sweep's many pages."""
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": format_bytes,
        "duration": format_seconds,
        "stripes": _stripes,
        "outcome": outcome,
        "shell": shlex.quote,
        "number": lambda value, form=",": "" if value is None else format(value, form),
    }
    return environment


def _write(template: str, content: Json, store: Store, path: Path) -> Path:
    script = (resources.files(_PACKAGE) / "templates" / "tokens.js").read_text("utf-8")
    compiled = _environment().get_template(template)
    page = compiled.render(
        content,
        version=metadata.version("tokengraft"),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    store.ownership.write(path, page.encode())
    return path
