"""Filling the templates."""

import base64
import hashlib
import os
import shlex
from importlib import metadata, resources
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tokengraft.cli.report import charts
from tokengraft.cli.report.comparison import compare_subjects, shown, table_of
from tokengraft.cli.report.compression import compression_curve
from tokengraft.cli.report.evidence import Evidence
from tokengraft.cli.report.labels import Stretch, readable
from tokengraft.cli.report.remaining_loss import remaining_loss
from tokengraft.cli.report.subjects import Subject
from tokengraft.cli.report.token_table import token_table
from tokengraft.cli.report.verdict import judge, quality_lost, tokens_saved
from tokengraft.cli.terminal import format_bytes, format_seconds
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.atomic import replacing
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.trade import TRADE_FILE
from tokengraft.pipeline.train.spec import LOSSES
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.tasks.runs import PAGE

_PACKAGE = "tokengraft.cli.report"
_SHADES = 5
_MOST_CURVES = 12


def write_run_page(subject: Subject) -> Path:
    run, metrics, stages = subject.record, subject.metrics, subject.description["stages"]
    assert run, "a refused cell has no folder"
    is_trained = bool(run.workflow.train.tokens)
    losses = subject.read("train", LOSSES) if is_trained else {}
    control, kept_step = subject.read("train:control", LOSSES), subject.read("train").get("kept_step", 0)
    defaults = Workflow(model=run.workflow.model).select(*Workflow.types_by_key())
    settings = run.workflow.select(*Workflow.types_by_key())
    content = {
        "name": subject.name,
        "workflow": run.workflow,
        "settings": {key: shown(value) for key, value in settings.items() if value != defaults.get(key)},
        "description": subject.description,
        "metrics": metrics,
        "verdict": judge(metrics, run.workflow) if metrics else None,
        # Those of `eval` repeat the verdict.
        "warnings": [(stage, note) for stage in stages if stage != "eval" for note in stages[stage]["notes"]],
        "is_trained": is_trained,
        "tokenizers": subject.read("tokenizer"),
        "init": subject.read("init"),
        "training": charts.training_chart(losses, control, metrics, kept_step) if losses else None,
        "origins": {stage: _origin(subject, stage) for stage in stages},
        "tokens": _about_tokens(subject, is_trained),
    }
    return _write("run.html", content, run.folder / PAGE)


def _about_tokens(subject: Subject, is_trained: bool) -> Json | None:
    if not (made := subject.artifact("tokenizer")):
        return None
    evidence = Evidence(subject, load_vocabulary(made.folder))
    curve, loss = compression_curve(evidence), remaining_loss(evidence)
    trade, metrics = subject.read("tokenizer", TRADE_FILE), subject.metrics
    measured = (tokens_saved(metrics), quality_lost(metrics)) if metrics else None
    return {
        "price": charts.price_chart(trade, measured) if trade else None,
        "has_source": evidence.source is not None,
        "sentences": evidence.sentences(),
        "curve": curve,
        "compression": charts.compression_chart(curve) if curve else None,
        "loss": loss,
        "frequency": charts.frequency_chart(loss["by_frequency"], is_trained) if loss else None,
        "sample_bytes": sum(len(text.encode()) for text in evidence.sample),
        "table": token_table(evidence),
    }


def _origin(subject: Subject, stage: str) -> str:
    """Which run's command built the stage's steps."""
    steps = subject.record.steps_of(stage) if subject.record else {}
    builders = {found.manifest["built_by"]["run"] for found in steps.values()}
    others = ", ".join(sorted(builders - {subject.name}))
    if subject.name in builders:
        return f"partly cached from {others}" if others else "built for this run"
    return others and f"cached from {others}"


def write_comparison_page(subjects: list[Subject], title: str, path: Path) -> Path:
    comparison, by_name = compare_subjects(subjects), {subject.name: subject for subject in subjects}
    runs, groups = comparison["runs"], []
    for number, row in enumerate(runs, 1):
        subject = by_name[row["name"]]
        page = subject.record and subject.record.folder / PAGE
        row["number"] = number
        row["link"] = quote(os.fsencode(os.path.relpath(page, path.parent))) if page and page.exists() else None
        row["verdict"] = judge(subject.metrics, subject.workflow) if subject.metrics and subject.workflow else None
    for group in dict.fromkeys(row["group"] for row in runs if row["group"]):
        rows = [row for row in runs if row["group"] == group]
        curves = {
            row["number"]: found for row in rows[:_MOST_CURVES] if (found := by_name[row["name"]].read("train", LOSSES))
        }
        groups.append(
            {"rows": rows, "trade_off": charts.trade_off_chart(rows), "curves": curves and charts.curves_chart(curves)}
        )
    header, cells, numeric = table_of(comparison)
    content = comparison | {"name": title, "groups": groups, "header": header, "cells": cells, "numeric": numeric}
    return _write("comparison.html", content, path)


def _stripes(stretch: Stretch) -> str:
    """A CSS background with a stripe for each token, as wide as its share of the bytes."""
    if len(stretch.tokens) == 1:
        return f"var(--t{stretch.first % _SHADES})"
    size, done, stops = sum(map(len, stretch.tokens)), 0, []
    for place, token in enumerate(stretch.tokens, stretch.first):
        stops.append(f"var(--t{place % _SHADES}) {done / size:.0%} {(done + len(token)) / size:.0%}")
        done += len(token)
    return f"linear-gradient(90deg, {', '.join(stops)})"


def _dig(model: str, metrics: Json, path: list[str]) -> Any:
    """One of a model's scores, or None if it has no such score."""
    found = metrics[model]
    for key in path:
        found = (found or {}).get(key)
    return found


def _finalize(value: Any) -> Any:
    """Every string that a template prints, before it is escaped."""
    return readable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _write(template: str, content: Json, path: Path) -> Path:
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
        "dig": _dig,
        "shell": shlex.quote,
        "number": lambda value, form=",": "" if value is None else format(value, form),
    }
    script = (resources.files(_PACKAGE) / "templates" / "tokens.js").read_text("utf-8")
    page = environment.get_template(template).render(
        content,
        version=metadata.version("tokengraft"),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", newline="")
    return path
