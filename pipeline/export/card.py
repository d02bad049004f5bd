"""The model card of an export: source, licence, method and scores, and nothing about the machine that made it."""

import re
import shutil
from pathlib import Path

import yaml

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.evaluate.checks import Check, failures, outcome
from tokengraft.pipeline.evaluate.measures import is_task, task_table
from tokengraft.pipeline.hub.model_config import kind_entry
from tokengraft.pipeline.hub.repository import LICENCE_FILES
from tokengraft.pipeline.system.files import Json, read_json

_MODELS = {"source": "Source", "init": "Transplanted", "trained": "Trained", "bigram": "Bigram baseline"}
_COLUMNS = {"bits_per_byte": "Bits per byte", "bytes_per_token": "Bytes per token"}
_ADAPTERS = {
    "beside": "transformers loads it with the model; vLLM needs `--enable-lora --lora-modules NAME=FOLDER`",
    "merged": "merged into the weights",
}
_ANSWERING = {"answering": "Bits per byte of answers from context"}


def source_licence(facts: Json) -> Json:
    """The licence keys of the source's model card."""
    path = Path(facts["source_folder"]) / "README.md" if facts.get("source_folder") else None
    text = path.read_text("utf-8-sig", "replace") if path and path.is_file() else ""
    header = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    try:
        fields = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError:
        fields = None
    keys = ("license", "license_name", "license_link")
    return {key: fields[key] for key in keys if fields.get(key)} if isinstance(fields, dict) else {}


def source_name(facts: Json) -> str:
    return str(facts["source"]) if facts.get("revision") else Path(facts["source"]).name


def card_frame(facts: Json, header: Json, out: Path) -> tuple[str, str, str]:
    """A card's front matter, its words for the source, and its terms. Copies the source's licence files."""
    for name in LICENCE_FILES if facts.get("source_folder") else ():
        if (path := Path(facts["source_folder"]) / name).is_file():
            shutil.copyfile(path, out / name)
    licence, source, language = source_licence(facts), source_name(facts), facts.get("language")
    header = header | {"tags": ["tokengraft"]} | licence
    if facts.get("revision"):
        header["base_model"] = source
    if language and re.fullmatch("[a-z]{2,3}", language):  # else it labels a domain
        header["language"] = [language]
    origin = f"`{source}`" + (f" (revision `{facts['revision']}`)" if facts.get("revision") else "")
    named = licence.get("license_name") or licence.get("license")
    terms = (
        f"The source's licence, `{named}`, applies."
        if named
        else "No licence was found in the source's card; check its terms."
    )
    return f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---", origin, terms


def write_card(model_folder: Path, out: Path, facts: Json, library: str, usage: str) -> None:
    """README.md, beside copies of the source's licence files."""
    config, source, language = read_json(model_folder / "config.json"), source_name(facts), facts.get("language")
    header, origin, terms = card_frame(
        facts, {"library_name": library, "pipeline_tag": kind_entry(model_folder).task}, out
    )
    sections = [
        header,
        f"# {source.rpartition('/')[2]} with a new tokenizer" + (f" ({language})" if language else ""),
        f"Made from {origin} with tokengraft. Its vocabulary differs from the source's, so use only its own tokenizer.",
        *(f"> {_plain(text)}" for text in cautions(model_folder, facts)),
        f"## Use\n\n{usage}",
        f"## Method\n\n{_method(facts, config)}",
        *_scores(facts.get("metrics") or {}),
        *_checks(facts.get("checks", []) if facts.get("metrics") else []),
        f"## Licence\n\n{terms}",
    ]
    (out / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8")


def cautions(model_folder: Path, facts: Json) -> list[str]:
    """What anyone who takes the model must know first. `export` says the same."""
    is_scored, said = bool(facts.get("metrics")), []
    if failed := failures(facts.get("checks") or []):
        subject = "This model" if is_scored else "The run that this model comes from"
        said.append(f"{subject} fails {len(failed)} of its checks. {' '.join(map(_sentence, failed))}")
    if not is_scored:
        said.append("This model has not been checked against its source.")
    source = facts.get("source_folder")
    if source and _own_head_size(Path(source)) == 0 and (size := _own_head_size(model_folder)):
        said.append(
            f"The LM head was untied from the embeddings, which adds {size / 1e6:,.1f}M parameters. "
            "Keep `tie_word_embeddings` false when you train or convert the model."
        )
    return said


def _own_head_size(folder: Path) -> int | None:
    """Zero if the head is the embeddings, and None if there is none."""
    model = skeleton(folder) if (folder / "config.json").exists() else None
    if model is None or (head := model.get_output_embeddings()) is None:
        return None
    return 0 if head.weight is model.get_input_embeddings().weight else head.weight.numel()


def _sentence(check: Check) -> str:
    return f"{str(check)[0].upper()}{str(check)[1:]}."


def _checks(checks: list[Check]) -> list[str]:
    rows = [list(map(_plain, one.cells[1:])) for one in checks if one.passed is not None]
    return [f"## Checks\n\n{outcome(checks)}\n\n{_table(['Check', 'Figure', 'Limit', 'Result'], rows)}"] if rows else []


def _plain(text: str) -> str:
    """A language's name is the user's text."""
    return re.sub(r"([|<>\[\]*\\])", r"\\\1", " ".join(text.split()))


def _method(facts: Json, config: Json) -> str:
    """Chosen settings only: the others hold paths."""
    workflow = facts.get("workflow") or {}
    tokenizer, train = workflow.get("tokenizer") or {}, workflow.get("train") or {}
    settings = {
        "Vocabulary carried over from an adaptation of": facts.get("adapted_base"),
        "PEFT adapter": _ADAPTERS.get(facts.get("adapter", "")),
        "Tokenizer mode": tokenizer.get("mode"),
        "Adopted tokenizer": Path(tokenizer["from"]).name if tokenizer.get("from") else None,
        "Embedding rows": (config.get("text_config") or config).get("vocab_size"),
        "Initializer": (workflow.get("init") or {}).get("method"),
        "Training tokens": train.get("tokens"),
        "Body during training": train.get("body") if train.get("tokens") else None,
        "Seed": workflow.get("seed"),
    }
    return _table(["Setting", "Value"], [[name, str(value)] for name, value in settings.items() if value is not None])


def _scores(metrics: Json) -> list[str]:
    if is_task(metrics):
        table = _table(["", "Source", "This model"], task_table(metrics, ["source", "trained"]))
        return [f"## Scores\n\nOn held-out text.\n\n{table}"]
    tasks = {
        f"{task} {measure}": (task, measure)
        for task, measures in (metrics.get("source") or {}).get("tasks", {}).items()
        for measure, value in measures.items()
        if isinstance(value, float) and "_stderr" not in measure
    }

    columns = _COLUMNS | (_ANSWERING if (metrics.get("source") or {}).get("answering") is not None else {})

    def cells(scores: Json) -> list[str]:
        downstream = (scores.get("tasks", {}).get(task, {}).get(measure) for task, measure in tasks.values())
        return ["" if value is None else f"{value:.3f}" for value in (*map(scores.get, columns), *downstream)]

    rows = [[label, *cells(metrics[name])] for name, label in _MODELS.items() if metrics.get(name)]
    note = "On the same held-out text. Fewer bits per byte is better, and compares across tokenizers."
    return [f"## Scores\n\n{note}\n\n{_table(['Model', *columns.values(), *tasks], rows)}"] if rows else []


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
