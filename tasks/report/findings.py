"""What a verdict is made of, whatever the kind of model."""

from dataclasses import dataclass
from typing import Literal

from tokengraft.pipeline.system.json_files import Json

Tone = Literal["good", "mixed", "bad", "plain"]

FIRST_TOKENS = 16384
TIMING_NOISE = 1.1
_WORTH_SAVING = 0.1


@dataclass(frozen=True)
class Finding:
    title: str
    figure: str
    tone: Tone
    detail: str


@dataclass(frozen=True)
class Verdict:
    headline: str
    tone: Tone
    findings: dict[str, Finding]
    advice: list[tuple[str, Json]]
    """Each a reason, and the settings to try."""


def tokens_saved(metrics: Json) -> float:
    return 1 - metrics["source"]["bytes_per_token"] / metrics["trained"]["bytes_per_token"]


def relative(own: float, other: float) -> str:
    if own >= 2 * other > 0:
        return f"{own / other:.1f}×"
    return f"{own / other - 1:+.1%}".replace("-", "−") if other else "n/a"


def token_finding(metrics: Json) -> Finding:
    source, result, saved = metrics["source"], metrics["trained"], tokens_saved(metrics)
    detail = f"{result['bytes_per_token']:.2f} bytes per token, from {source['bytes_per_token']:.2f}."
    if result["parameters"] != source["parameters"]:
        detail += f" Parameters: {relative(result['parameters'], source['parameters'])}."
    is_smaller = result["parameters"] < source["parameters"]
    tone: Tone = "good" if saved >= _WORTH_SAVING else "plain" if is_smaller and saved > -_WORTH_SAVING else "mixed"
    return Finding("Tokens saved", f"{saved:.0%}".replace("-", "−"), tone, detail)


def token_change(metrics: Json) -> str:
    saved = tokens_saved(metrics)
    return f"{abs(saved):.0%} {'fewer' if saved > 0 else 'more'} tokens" if abs(saved) >= 0.005 else "as many tokens"
