"""Sampling from the source and the result only until every check of their writing is decided."""

from collections.abc import Callable, Collection, Sequence

from tokengraft.pipeline.evaluate.checks import undecided_samples
from tokengraft.pipeline.evaluate.drift import Language
from tokengraft.pipeline.evaluate.generation import KINDS, MOST_ROUNDS, Prompts, Writer, add_source_nats
from tokengraft.pipeline.evaluate.generation_scores import Written, score_generation
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_WRITING_PER_SCORING = 6


def source_round(
    source: Reader, prompts: Prompts, seed: int, kinds: Collection[str] = KINDS, number: int = 0
) -> dict[str, list[Json]]:
    writing, scoring = parts(_WRITING_PER_SCORING, 1, nested=True)
    with writing:
        written = Writer(source, source.vocabulary, seed).write(prompts, kinds, number)
    with scoring:
        add_source_nats(source, written.get("continuations", []))
    return written


def sample_until_decided(
    first: dict[str, list[Json]],
    load: Callable[[str], Reader],
    old: Vocabulary,
    prompts: Prompts,
    languages: Sequence[Language],
    saved: float,
    seeds: tuple[int, int],
) -> tuple[dict[str, Written], dict[str, Json]]:
    """What the `source` and the `trained` model wrote, and their scores.

    `first` is the source's first round. `load` gives either model, and only one is held at a time. With equal `seeds`
    both draw the same random numbers, so their texts part ways only where the models do.
    """
    written: dict[str, Written] = {"source": {kind: [own] for kind, own in first.items()}, "trained": {}}
    kinds: Collection[str] = list(first)
    # A further round is seldom needed, so it is not counted in the progress.
    for number, part in enumerate(parts(1, *[0] * (MOST_ROUNDS - 1), nested=True)):
        with part:
            writing, scoring = parts(_WRITING_PER_SCORING, 1, nested=True)
        with writing:
            found = {"trained": Writer(load("trained"), old, seeds[1]).write(prompts, kinds, number)}
        with scoring:
            add_source_nats(load("source"), found["trained"].get("continuations", []))
            found |= {"source": source_round(load("source"), prompts, seeds[0], kinds, number)} if number else {}
        for name, own in found.items():
            for kind, samples in own.items():
                written[name].setdefault(kind, []).append(samples)
        scores = score_generation(written, languages, saved)
        if not (kinds := undecided_samples(scores["source"], scores["trained"])):
            break
    return written, scores
