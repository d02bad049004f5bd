"""The model card of an export: source, licence, method and scores, and nothing about the machine that made it."""

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.evaluate.checks import Check, failures, outcome
from tokengraft.pipeline.evaluate.metrics import MODELS, Metrics, score_table
from tokengraft.pipeline.hub.model_config import kind_entry
from tokengraft.pipeline.hub.repository import LICENCE_FILES
from tokengraft.pipeline.system.files import Json, read_json

_READ_ONLY = (
    "Do not fine-tune it, or take its perplexity with other tools. Some of its tokens are read and never generated, "
    "and its tokenizer puts those in the labels, so the loss is absurd. Fine-tune the source, and convert that again."
)


@dataclass(frozen=True)
class CardFacts:
    source: str
    """A Hub id, or a name for a folder that does not give its path away."""
    revision: str | None = None
    source_folder: Path | None = None
    """With the source's card and licence files, unless they are gone."""
    language: str | None = None
    method: dict[str, object] = field(default_factory=dict)
    """Settings by their titles. Those that are None are left out."""
    metrics: Metrics | None = None
    """None if the run's scores are not this model's."""
    checks: Sequence[Check] = ()
    test_text: Callable[[], Sequence[str]] = tuple
    """For a format that tries the model which it wrote. No card quotes it."""
    has_read_only: bool = False

    @property
    def short_name(self) -> str:
        return self.source.rpartition("/")[2]

    @property
    def licence(self) -> Json:
        """The licence keys of the source's model card."""
        path = self.source_folder and self.source_folder / "README.md"
        text = path.read_text("utf-8-sig", "replace") if path and path.is_file() else ""
        header = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
        try:
            fields = yaml.safe_load(header[1]) if header else None
        except yaml.YAMLError:
            fields = None
        keys = ("license", "license_name", "license_link")
        return {key: fields[key] for key in keys if fields.get(key)} if isinstance(fields, dict) else {}


def write_card(model: Path, out: Path, facts: CardFacts, library: str, usage: str) -> None:
    """README.md, beside copies of the source's licence files."""
    header, origin, terms = card_frame(facts, {"library_name": library, "pipeline_tag": kind_entry(model).task}, out)
    config = read_json(model / "config.json")
    method = facts.method | {"Embeddings": (config.get("text_config") or config).get("vocab_size")}
    settings = [[title, str(value)] for title, value in method.items() if value is not None]
    warnings = [f"> {_escaped(text)}" for text in cautions(model, facts)]
    sections = [
        header,
        f"# {facts.short_name} with a new tokenizer" + (f" ({facts.language})" if facts.language else ""),
        *warnings[: facts.has_read_only],
        f"Made from {origin} with tokengraft. Its vocabulary differs from the source's, so use only its own tokenizer.",
        *warnings[facts.has_read_only :],
        f"## Use\n\n{usage}",
        f"## Method\n\n{_table(['Setting', 'Value'], settings)}",
        *([_scores(facts.metrics), _checks(facts.checks)] if facts.metrics else []),
        f"## Licence\n\n{terms}",
    ]
    (out / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8")


def card_frame(facts: CardFacts, header: Json, out: Path) -> tuple[str, str, str]:
    """Any card's front matter, its words for the source, and its terms. Copies the source's licence files."""
    for name in LICENCE_FILES:
        if facts.source_folder and (path := facts.source_folder / name).is_file():
            shutil.copyfile(path, out / name)
    header, origin = header | {"tags": ["tokengraft"]} | facts.licence, f"`{facts.short_name}`"
    if facts.revision:
        header["base_model"], origin = facts.source, f"`{facts.source}` (revision `{facts.revision}`)"
    if facts.language and re.fullmatch("[a-z]{2,3}", facts.language):  # else it labels a domain
        header["language"] = [facts.language]
    terms = "No licence was found in the source's card; check its terms."
    if licence := header.get("license_name") or header.get("license"):
        terms = f"The source's licence, `{licence}`, applies."
    return f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---", origin, terms


def cautions(model: Path, facts: CardFacts) -> list[str]:
    """What anyone who takes the model must know first. `export` says the same."""
    said = [_READ_ONLY] if facts.has_read_only else []
    if failed := list(map(str, failures(facts.checks))):
        subject = "This model" if facts.metrics else "The run that this model comes from"
        sentences = " ".join(f"{text[0].upper()}{text[1:]}." for text in failed)
        said.append(f"{subject} fails {len(failed)} of its checks. {sentences}")
    if not facts.metrics:
        said.append("This model has not been checked against its source.")
    if facts.source_folder and _untied_size(facts.source_folder) == 0 and (size := _untied_size(model)):
        said.append(
            f"The LM head was untied from the embeddings, which adds {size / 1e6:,.1f}M parameters. "
            "Keep `tie_word_embeddings` false when you train or convert the model."
        )
    return said


def _untied_size(folder: Path) -> int | None:
    """The LM head's own parameters: zero if it is tied, and None if there is none."""
    model = skeleton(folder) if (folder / "config.json").exists() else None
    if model is None or (lm_head := model.get_output_embeddings()) is None:
        return None
    return 0 if lm_head.weight is model.get_input_embeddings().weight else lm_head.weight.numel()


def _checks(checks: Sequence[Check]) -> str:
    rows = [one.cells[1:] for one in checks if one.passed is not None]
    return f"## Checks\n\n{outcome(checks)}\n\n{_table(['Check', 'Figure', 'Limit', 'Result'], rows)}"


def _scores(metrics: Metrics) -> str:
    models = [name for name in MODELS if name in metrics]
    table = score_table(metrics, models).items()
    rows = [[one.title, *cells, one.better] for one, cells in table if not one.key.startswith("speed.")]
    header = ["", *(MODELS[name].capitalize() for name in models), "Better"]
    return f"## Scores\n\nAll on the same held-out text.\n\n{_table(header, rows)}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in [header, ["---"] * len(header), *rows])


def _escaped(text: str) -> str:
    """The name of a language or a folder is the user's text."""
    return re.sub(r"([|<>\[\]*\\])", r"\\\1", " ".join(text.split()))
