"""What each of `fitted`'s devices is worth: the rise in cross-entropy without it, on text that the fit did not see.

Cells are percentages, each with its paired standard error over windows. A window is 96 tokens of text, and then its
first 32 again: the echo. The LM head's devices are turned off by fitting its last round again without them, and an
embedding signal by leaving it out of the blend, under the same LM head. Neither lets the rest adapt fully, so both
overstate a device's worth somewhat.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from quality import TABLES as QUALITY
from runner import Bench, Benchmark, Measured, main, read_documents
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft.pipeline import transplant
from tokengraft.pipeline.corpus.folder import read_test
from tokengraft.pipeline.init.fitted import lm_head, method, probe
from tokengraft.pipeline.init.fitted.newton import LinearHead, fit_shares
from tokengraft.pipeline.init.fitted.probe import HeldOutStates
from tokengraft.pipeline.init.fitted.signals import Guess

CASES = {
    "Granite, de": QUALITY["extend"].rows["Granite on German"],
    "SmolLM2, uk": QUALITY["extend"].rows["SmolLM2 on Ukrainian"],
    "SmolLM2, Python": QUALITY["replace"].rows["SmolLM2 on Python"],
}
PARTS = ("text", "echo", "English")
DEVICES = [
    *(f"Embeddings: {name}" for name in ("pieces", "assembled", "contexts")),
    *(f"LM head: {name}" for name in ("first piece", "same start", "other pieces", "contexts", "embedding")),
    *(f"LM head: {name}" for name in ("bigram lifts", "bigram states", "language")),
    *(f"Bias: {name}" for name in ("calibrated", "variance", "first piece's bias", "constant")),
    "Shares that vary with frequency",
    "Shares that vary with use in replay",
    "The Newton fit",
    "The fit across families",
]
TEXT, ECHO = 96, 32
WINDOWS, ENGLISH_WINDOWS, EMBEDDING_WINDOWS = 32, 8, 12
_ENGLISH_HELD_EVERY = 50

Effects = Iterator[tuple[str, list[str]]]


def effect(without: Tensor, whole: Tensor) -> list[str]:
    """A cell for each of PARTS, from the losses of each token. The echo's first two tokens cannot be foreseen."""

    def sums(losses: Tensor) -> list[Tensor]:
        windows = losses[: len(without)].view(-1, TEXT + ECHO)
        return [windows[:WINDOWS, :TEXT].sum(1), windows[:WINDOWS, TEXT + 2 :].sum(1), windows[WINDOWS:, :TEXT].sum(1)]

    rises = [100 * (a - b) / b.mean() for a, b in zip(sums(without), sums(whole), strict=True)]
    return [f"{rise.mean():+.2f} ± {rise.std() / len(rise) ** 0.5:.2f}" if len(rise) else "" for rise in rises]


def spy(owner: Any, name: str) -> Any:
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def head_effects(
    fitter: lm_head.HeadFitter, states: HeldOutStates, estimates: dict[str, Guess], judged: HeldOutStates
) -> Effects:
    with spy(LinearHead, "sampled") as sampled, spy(lm_head, "fit_shares") as fitted:
        fitter.fit(states, estimates)
    head, (terms, offsets, prior, start) = sampled.call_args.args[0], fitted.call_args.args
    best = fit_shares(terms, offsets, prior, start)

    def losses(shares: Tensor) -> Tensor:
        return judged.losses(*states.as_stored(*head.at(shares.view(len(lm_head._GROUPS), -1))))

    def without(is_off: np.ndarray) -> Tensor:
        kept, shares = torch.from_numpy(~is_off.ravel()), torch.zeros_like(prior)
        shares[kept] = fit_shares(terms[..., kept], offsets, prior[kept], best[kept])
        return losses(shares)

    whole = losses(best)
    names, groups = np.meshgrid([name.split(",")[0] for name in head.names], lm_head._GROUPS)
    for name in dict.fromkeys(names[0]):
        yield (
            f"{'LM head' if name in {*estimates, 'first piece'} else 'Bias'}: {name}",
            effect(without(names == name), whole),
        )
    yield "Shares that vary with frequency", effect(without(np.char.endswith(groups, "frequency")), whole)
    yield "Shares that vary with use in replay", effect(without(groups == "retained"), whole)
    yield "The Newton fit", effect(losses(prior), whole)


@torch.no_grad()
def effects(given: Sequence[Any], texts: list[str], retain: list[str], unseen: Sequence[list[str]]) -> Effects:
    """`given` are the model and both tokenizers. `unseen` are documents of the corpus, and of English."""
    with spy(method, "race_blends") as raced, spy(lm_head.HeadFitter, "best") as fit:
        transplant(*given, texts=texts, retain=retain)
    (estimator, estimates, reader, _), (fitter, states, embeddings) = raced.call_args.args, fit.call_args.args
    new = method.race_blends(*raced.call_args.args)
    reader.embeddings[estimator.ids] = new.vectors
    blends = fitter.blends(states, embeddings)
    heads = {name: fitter.fit(states, signals) for name, (signals, _) in blends.items()}
    chosen = min(heads, key=lambda name: heads[name].loss(states) / blends[name][1])

    windows = np.concatenate(
        [
            stream[np.linspace(0, len(stream) - TEXT, count).astype(int)[:, None] + np.arange(TEXT)]
            for stream, count in zip(map(reader.graft.target.stream, unseen), (WINDOWS, ENGLISH_WINDOWS), strict=True)
        ]
    )
    is_english = np.arange(len(windows)) >= WINDOWS
    reader.evidence = replace(reader.evidence, windows=np.hstack([windows, windows[:, :ECHO]]), is_retained=is_english)

    def judge(vectors: Tensor, count: int) -> HeldOutStates:
        with patch.object(probe, "_TAIL_SAMPLES", len(reader.graft.target)):
            return reader.states(estimator.ids, vectors, "judging", count / len(windows))

    judged = judge(new.vectors, len(windows))
    losses = {name: judged.losses(head.weight, head.bias) for name, head in heads.items()}
    yield from head_effects(fitter, states, blends[chosen][0], judged)
    if "across families" in heads:  # whether or not it was chosen
        yield "The fit across families", effect(losses["blend"], losses["across families"])
    for name, share in new.blend.items():
        without = judge(new.vectors - share * estimates[name](), EMBEDDING_WINDOWS)
        yield f"Embeddings: {name}", effect(without.losses(heads[chosen].weight, heads[chosen].bias), losses[chosen])


@cache
def _of_case(bench: Bench, name: str) -> tuple[dict[str, list[str]], str]:
    case, english = CASES[name], read_documents(bench.text("en", "train"))
    run, model = bench.run(case, "tokenizer"), AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    given = model, *map(AutoTokenizer.from_pretrained, (case.model, run.folder / "tokenizer"))
    texts, validation = (read_test(run.folder / "corpus", split) for split in ("train", "validation"))
    retain = [text for i, text in enumerate(english) if i % _ENGLISH_HELD_EVERY]
    return dict(effects(given, texts, retain, (validation, english[::_ENGLISH_HELD_EVERY]))), run.hardware


def _measure(bench: Bench, device: str) -> Measured:
    found = [_of_case(bench, name) for name in CASES]
    return Measured([cell for cells, _ in found for cell in cells.get(device, [""] * len(PARTS))], found[0][1])


_HEADER = ["Turned off", *(f"{case}: {part}" for case in CASES for part in PARTS)]
TABLES = {"ablate-fitted": Benchmark(_HEADER, dict(zip(DEVICES, DEVICES, strict=True)), _measure)}

if __name__ == "__main__":
    main(__doc__, TABLES)
