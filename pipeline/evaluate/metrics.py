"""What eval/metrics.json holds, and what each measure in it is called wherever it is shown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

from tokengraft.pipeline.config.workflow import dotted

ModelName = Literal["source", "init", "trained", "control", "bigram"]
Figures = dict[str, Any]
"""Numbers by name, perhaps in groups. `NAME_interval` holds the two ends of NAME's 95% interval."""


class Scores(TypedDict, total=False):
    """Of one model on one text, without most intervals. Any may be missing, and from an earlier release many are."""

    bits_per_byte: float
    perplexity: float
    perplexity_ratio: float
    change: float
    change_interval: list[float] | None
    bytes_per_token: float
    bytes: int
    text_sha256: str
    lossy_passages: int
    parameters: int
    speed: Figures
    # The same model on other text.
    inside: "Scores"
    validation: "Scores"
    retain: "Scores | None"
    beyond: "Scores | None"
    languages: "dict[str, Scores]"
    # Of a language model.
    start: str
    masked: bool
    read_only: bool
    echo: float
    answering: float | None
    answering_change: float | None
    answering_change_interval: list[float] | None
    answering_gain: float | None
    context_gain: float | None
    name_recall: float
    name_unseen: float
    long_context: Figures
    segmentation: Figures
    generation: Figures
    samples: list[dict[str, str]]
    tasks: dict[str, Figures]
    # Of a task model, which has bits per byte only if it has a decoder.
    kind: str
    agreement: Figures
    labelled: Figures
    file_bytes: int
    # Of a translation model.
    chrf: float
    new_language: str | None
    directions: dict[str, Figures]
    unknown: dict[str, Figures]


class Metrics(TypedDict, total=False):
    source: Scores
    init: Scores
    trained: Scores
    control: Scores
    bigram: Scores
    round_trip: Figures
    budget: Figures
    kind: str
    """Only a task model's metrics name it."""
    changed_answers: list[dict[str, Any]]
    moved_inputs: list[dict[str, Any]]
    """Where the answer is a vector or a score: the inputs whose answers moved most."""


MODELS: dict[ModelName, str] = {
    "source": "source",
    "init": "before training",
    "trained": "new model",
    "control": "control",
    "bigram": "bigrams",
}
_TEXTS = {
    "inside": "inside documents",
    "validation": "on validation text",
    "retain": "on retained text",
    "beyond": "beyond the corpus",
}


@dataclass(frozen=True)
class Measure:
    key: str
    """Dotted, within a model's scores."""
    title: str
    form: str = ".3f"
    better: Literal["lower", "higher", ""] = "lower"
    is_detail: bool = False
    """Only the report has room for it."""

    def on(self, text: str) -> "Measure":
        """On one of `other_texts`, or for an empty name, on the test text."""
        group, _, name = text.partition(".")
        where = _TEXTS.get(text) or (name if group == "directions" else f"in {name}")
        return replace(self, key=f"{text}.{self.key}", title=f"{self.title}, {where}") if text else self

    @property
    def interval(self) -> "Measure":
        return replace(self, key=f"{self.key}_interval", title="  95% interval", better="")

    def of(self, scores: Mapping[str, object]) -> Any:
        """None if it was not measured."""
        return dotted(dict(scores)).get(self.key)

    def before_and_after(self, metrics: Metrics) -> tuple[float, float]:
        return self.of(metrics["source"]), self.of(metrics["trained"])

    def shown(self, value: float | list[float] | None) -> str:
        if isinstance(value, list):
            return "–".join(map(self.shown, value))
        return "" if value is None else format(value, self.form)


_TABLE = (
    Measure("chrf", "chrF", ".1f", "higher"),
    Measure("agreement.cosine", "cosine to the source", better="higher"),
    Measure("agreement.same_neighbours", "nearest neighbours as before", better="higher"),
    Measure("agreement.same_order", "pairs ranked as before", better="higher"),
    Measure("agreement.same_best", "best passages as before", better="higher"),
    Measure("agreement.same_labels", "labels as before", better="higher"),
    Measure("agreement.same_word_labels", "word labels as before", better="higher"),
    Measure("agreement.same_rarer_labels", "rarer word labels as before", better="higher"),
    Measure("agreement.same_spans", "answers as before", better="higher"),
    Measure("agreement.same_outputs", "greedy outputs as before", better="higher"),
    Measure("agreement.text_overlap", "text in common", better="higher"),
    Measure("labelled.accuracy", "accuracy on your labels", better="higher"),
    Measure("labelled.word_accuracy", "word accuracy on your labels", better="higher"),
    Measure("labelled.exact_match", "exact match on your labels", better="higher"),
    Measure("labelled.text_overlap", "text in common with your labels", better="higher"),
    Measure("labelled.spearman", "rank correlation with your labels", better="higher"),
    Measure("labelled.ndcg_at_10", "nDCG@10 on your queries", better="higher"),
    Measure("labelled.recall_at_1", "recall@1 on your queries", better="higher"),
    Measure("labelled.recall_at_10", "recall@10 on your queries", better="higher"),
    Measure("labelled.queries", "queries asked", ",", "", is_detail=True),
    Measure("labelled.passages", "passages searched", ",", "", is_detail=True),
    Measure("bits_per_byte", "bits per byte"),
    Measure("echo", "bits per byte of a repeated line"),
    Measure("answering", "bits per byte of answers from context"),
    Measure("answering_change", "rise in bits per byte of answers from context", is_detail=True),
    Measure("name_recall", "bits per byte of a name seen before", is_detail=True),
    Measure("name_unseen", "bits per byte of a name not seen", better="", is_detail=True),
    Measure("context_gain", "bits per byte saved by context", better="higher"),
    Measure("segmentation.canonical_bits_per_byte", "bits per byte of short openings", is_detail=True),
    Measure("segmentation.summed_bits_per_byte", "the same, over any segmentation", is_detail=True),
    Measure("long_context.alone", "bits per byte of a passage alone", is_detail=True),
    Measure("long_context.late", "the same, late in a long text", is_detail=True),
    Measure("long_context.echo_far", "bits per byte of a line repeated far back", is_detail=True),
    Measure("unknown_share", "text that is read as unknown", ".2%"),
    Measure("bytes_per_token", "bytes per token", ".2f", "higher"),
    Measure("perplexity", "perplexity per token", ",.1f", ""),
    Measure("speed.prefill_bytes_per_second", "prefill, in bytes a second", ",.0f", "higher"),
    Measure("speed.generation_bytes_per_second", "decode, in bytes a second", ",.0f", "higher"),
    Measure("speed.inputs_per_second", "throughput, in inputs a second", ",.1f", "higher"),
    Measure("parameters", "parameters", ","),
    Measure("file_bytes", "bytes of weights", ","),
    Measure("generation.bytes_per_token", "bytes per generated token", ".2f", "higher"),
    Measure("generation.allowed_bytes_per_token", "the same, as the tokenizer encodes that text", ".2f", "higher"),
    Measure("generation.new_token_share", "generated tokens that are new", ".0%", ""),
    Measure("generation.saving_shown", "the saving that shows in generation", ".0%", "higher"),
    Measure("generation.repetition", "generated text that repeats", ".0%"),
    Measure("generation.broken_utf8", "texts with broken UTF-8", ".0%"),
    Measure("generation.drift", "texts that leave the language", ".0%"),
    Measure("generation.source_bits_per_byte", "the source's bits per generated byte"),
    Measure("generation.copied", "numbers, names and code copied exactly", ".0%", "higher"),
    Measure("generation.copied_numbers", "numbers copied", ".0%", "higher", is_detail=True),
    Measure("generation.copied_names", "names copied", ".0%", "higher", is_detail=True),
    Measure("generation.copied_code", "code copied", ".0%", "higher", is_detail=True),
    Measure("generation.chat.old.stopped", "replies that stop, in English", ".0%", "higher"),
    Measure("generation.chat.new.stopped", "replies that stop, in the corpus's language", ".0%", "higher"),
    Measure("generation.chat.old.followed", "instructions followed, in English", ".0%", "higher"),
    Measure("generation.chat.new.followed", "instructions followed, in the corpus's language", ".0%", "higher"),
    Measure("generation.json", "JSON as asked", ".0%", "higher"),
    Measure("generation.tool_calls", "tool calls that parse", ".0%", "higher"),
    # These are of a whole run, so no model's scores hold them.
    Measure("quality_lost", "rise in bits per byte", ".1%"),
    Measure("tokens_saved", "tokens saved", ".1%", "higher"),
    Measure("round_trip.changed_passages", "passages that do not come back from their ids", ".1%"),
    Measure("round_trip.export_problem", "errors in loading it", "d"),
    Measure("round_trip.other_ids", "passages with other ids in AutoTokenizer", ".1%"),
    Measure("round_trip.output_difference", "change in the model's outputs", ".1%"),
)
MEASURES = {measure.key: measure for measure in _TABLE}
"""In the order that tables show them."""


def is_task(metrics: Metrics) -> bool:
    return "kind" in metrics


def measures_in(scores: Scores, group: str = "") -> list[Measure]:
    """Those that were measured, of all or of a group such as `agreement`."""
    figures = dotted(dict(scores))
    return [one for key, one in MEASURES.items() if key.startswith(group) and figures.get(key) is not None]


def main_measure(metrics: Metrics) -> Measure:
    """What runs are ranked by: bits per byte, or a task model's agreement with its source."""
    return measures_in(metrics["source"])[0]


def other_texts(scores: Scores) -> list[str]:
    """The dotted keys under which these scores hold the same model's on further text."""
    return [*(f"languages.{name}" for name in scores.get("languages", {})), *filter(scores.get, _TEXTS)]


def direction_measures(scores: Scores) -> list[tuple[Measure, Figures]]:
    """A translation model's chrF in each direction, with all that is known of that direction."""
    found = [(MEASURES["chrf"].on(f"directions.{name}"), own) for name, own in scores.get("directions", {}).items()]
    return [
        (one if own["has_references"] else replace(one, title=f"{one.title}, against the source's output"), own)
        for one, own in found
    ]


def direction_check(source: Scores, direction: Figures) -> str:
    """The name of the check that judges it."""
    return "translation" if direction["is_new"] else "retention" if source["new_language"] else "loss"


def quality_lost(metrics: Metrics, text: str = "") -> float:
    before, after = MEASURES["bits_per_byte"].on(text).before_and_after(metrics)
    return after / before - 1


def tokens_saved(metrics: Metrics, text: str = "") -> float:
    before, after = MEASURES["bytes_per_token"].on(text).before_and_after(metrics)
    return 1 - before / after


def speed_ups(metrics: Metrics) -> dict[Measure, float]:
    """The last is of decoding, or of a task model's answers. Empty unless both were timed on one kind of device."""
    source, result = (metrics[name].get("speed") or {} for name in ("source", "trained"))
    timed = measures_in(metrics["source"], "speed") if source.get("device") == result.get("device") else []
    speeds = {measure: measure.before_and_after(metrics) for measure in timed}
    return {measure: after / before for measure, (before, after) in speeds.items() if before}


def score_table(metrics: Metrics, models: Sequence[ModelName], details: bool = False) -> dict[Measure, list[str]]:
    """Each measure's cells, one for each of the models. Without the measures that none of them has."""
    figures = [dotted(dict(metrics[name])) for name in models]
    rows = {measure: [measure.shown(own.get(measure.key)) for own in figures] for measure in _rows(metrics)}
    return {measure: cells for measure, cells in rows.items() if any(cells) and (details or not measure.is_detail)}


def _rows(metrics: Metrics) -> Iterator[Measure]:
    source, main = metrics["source"], main_measure(metrics)
    qualifier = "pseudo-" if source.get("masked") else "the decoder's " if is_task(metrics) else ""
    for key, measure in MEASURES.items():
        if key in ("bits_per_byte", "perplexity"):
            measure = replace(measure, title=qualifier + measure.title)
        yield measure
        if key == "chrf":
            yield from (row for one, _ in direction_measures(source) for row in (one, one.interval))
        if key == "unknown_share":
            yield from (measure.on(f"unknown.{name}") for name in source.get("unknown", {}))
        if key.startswith(("agreement", "labelled", "bits_per_byte", "answering_change")):
            yield measure.interval
        if key in (main.key, "bytes_per_token"):
            yield from (replace(measure.on(text), is_detail=key != main.key) for text in other_texts(source))
    for task, figures in source.get("tasks", {}).items():
        for name in (name for name, value in figures.items() if isinstance(value, float)):
            yield Measure(f"tasks.{task}.{name}", f"{task} {name}", better="")
