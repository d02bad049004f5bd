"""What each measure is called, wherever it is shown."""

from collections.abc import Sequence

from tokengraft.pipeline.config.workflow import dotted
from tokengraft.pipeline.system.files import Json

# What the figures of generation are called, wherever they are shown.

ROWS = [
    (title, f"generation.{key}", form)
    for title, key, form in (
        ("bytes per written token", "bytes_per_token", ".2f"),
        ("… that the tokenizer allows", "allowed_bytes_per_token", ".2f"),
        ("written tokens that are new", "new_token_share", ".0%"),
        ("written text that repeats", "repetition", ".0%"),
        ("texts with broken UTF-8", "broken_utf8", ".0%"),
        ("texts that leave the language", "drift", ".0%"),
        ("the source's bits per written byte", "source_bits_per_byte", ".3f"),
        ("numbers copied", "copied_numbers", ".0%"),
        ("names copied", "copied_names", ".0%"),
        ("code copied", "copied_code", ".0%"),
        ("replies that stop, in English", "chat.old.stopped", ".0%"),
        ("… in the corpus's language", "chat.new.stopped", ".0%"),
        ("instructions followed, in English", "chat.old.followed", ".0%"),
        ("… in the corpus's language", "chat.new.followed", ".0%"),
        ("JSON as asked", "json", ".0%"),
        ("tool calls that parse", "tool_calls", ".0%"),
    )
]
"""Each a title, the dotted key under a model's scores, and a format."""


# What a task model's scores are called, wherever they are shown.

TITLES = {
    "cosine": "cosine to the source",
    "same_neighbours": "nearest neighbours as before",
    "same_order": "pairs ranked as before",
    "same_best": "best passages as before",
    "same_labels": "labels as before",
    "same_word_labels": "word labels as before",
    "same_rarer_labels": "rarer word labels as before",
    "same_spans": "answers as before",
    "same_outputs": "greedy outputs as before",
    "text_overlap": "text in common",
    "accuracy": "accuracy",
    "word_accuracy": "word accuracy",
    "exact_match": "exact match",
    "spearman": "rank correlation",
}


def is_task(metrics: Json) -> bool:
    return "kind" in metrics


def measures_in(figures: Json) -> list[str]:
    """The headline comes first."""
    return [name for name in TITLES if name in figures]


def headline(metrics: Json) -> str:
    return measures_in(metrics["source"]["agreement"])[0]


def _rows(metrics: Json) -> list[tuple[str, str, str]]:
    """A table's rows: each a title, the dotted key under a model's scores, and a format."""
    source, main, rows = metrics["source"], headline(metrics), []
    for part, note in (("agreement", ""), ("labelled", ", labelled file")):
        for name in measures_in(source.get(part, {})):
            rows.append((TITLES[name] + note, f"{part}.{name}", "{:.3f}"))
            rows.append(("  95% interval", f"{part}.{name}_interval", "{0[0]:.3f}–{0[1]:.3f}"))
    return [
        *rows,
        *(
            (f"{TITLES[main]}, {name}", f"languages.{name}.agreement.{main}", "{:.3f}")
            for name in source.get("languages", {})
        ),
        (f"{TITLES[main]}, retained text", f"retain.agreement.{main}", "{:.3f}"),
        (f"{TITLES[main]}, beyond the corpus", f"beyond.agreement.{main}", "{:.3f}"),
        ("the decoder's bits per byte", "bits_per_byte", "{:.3f}"),
        ("  95% interval", "bits_per_byte_interval", "{0[0]:.2f}–{0[1]:.2f}"),
        ("bytes per token", "bytes_per_token", "{:.2f}"),
        ("inputs per second", "speed.inputs_per_second", "{:,.1f}"),
        ("parameters", "parameters", "{:,}"),
        ("bytes of weights", "file_bytes", "{:,}"),
    ]


def task_table(metrics: Json, models: Sequence[str]) -> list[list[str]]:
    """Without the rows that no model has."""
    scores = [dotted(metrics[name]) for name in models]
    rows = [
        [title, *("" if own.get(key) is None else form.format(own[key]) for own in scores)]
        for title, key, form in _rows(metrics)
    ]
    return [row for row in rows if any(row[1:])]
