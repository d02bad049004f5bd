"""What each kind of job costs and keeps: retention, supertokens, teachers and drafts, chat models, masked models."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from runner import INSTRUCT, PYTHIA, SMOL, Bench, Json, main, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tokengraft.pipeline.evaluate.passages import choose_passages

SMOL_TOKENS = 49152
_DRAFT_PROMPTS = _DRAFTED_TOKENS = 32
_ANSWER_TOKENS = 64
# Each instruction, and a pattern that an answer which follows it holds.
_INSTRUCTIONS = [
    *(
        (f'Repeat the word "{word}" and nothing else.', rf"(?i)\b{word}\b")
        for word in ("river", "yellow", "pencil", "window")
    ),
    *(
        (f"What is the capital of {land}? Answer briefly.", city)
        for land, city in (("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome"), ("Egypt", "Cairo"))
    ),
    *((f"What is {a} + {b}? Answer briefly.", rf"\b{a + b}\b") for a, b in ((2, 3), (4, 4), (10, 7), (6, 5))),
    *(
        (f'Write one short sentence that contains the word "{word}".', rf"(?i){word}")
        for word in ("garden", "train", "music", "bread")
    ),
    *(
        (f"Answer yes or no: is {claim}?", rf"(?i)^\W*{answer}")
        for claim, answer in (("the sun hot", "yes"), ("ice cold", "yes"), ("a cat a plant", "no"), ("grass red", "no"))
    ),
]


def _score(bench: Bench, model: Path | str, language: str) -> float:
    return bench.referee(model, bench.text(language))["bits_per_byte"]


def _documents(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_text("utf-8").splitlines()]


def retention(bench: Bench) -> None:
    extend = {"tokenizer.mode": "extend", "tokenizer.vocab_size": SMOL_TOKENS + 4096}
    cases = {
        "extend, init": extend | {"train.tokens": 0},
        "extend, trained": extend,
        "replace, trained": {"tokenizer.vocab_size": 8192},
    }

    def row(title: str, settings: Json) -> list[Any]:
        result = bench.run(bench.learning(SMOL, "uk") | settings)
        return [title, _score(bench, result.model, "uk"), _score(bench, result.model, "en"), round(result.seconds)]

    print_table(["adapted to Ukrainian", "Ukrainian", "English", "seconds"], (row(*case) for case in cases.items()))
    print(f"\nThe source's English: {_score(bench, SMOL, 'en')}")


def supertokens(bench: Bench) -> None:
    def row(method: str | bool) -> list[Any]:
        settings = {"tokenizer.vocab_size": 16384, "tokenizer.supertokens": method, "train.tokens": 0}
        score = bench.referee(bench.run(bench.learning(PYTHIA, "python") | settings).model, bench.text("python"))
        return [method, score["bytes_per_token"], score["bits_per_byte"]]

    print_table(["supertokens", "bytes per token", "bits per byte"], map(row, (False, "superbpe", "chunks")))


def teacher(bench: Bench) -> None:
    adopting = bench.learning(PYTHIA, "en") | {"tokenizer.mode": "adopt", "tokenizer.from": SMOL}
    # Any run on the teacher leaves a sample of its text in the store. This one is enough to train on without repeats.
    sampling = {"corpus.generated_tokens": 24576, "init.method": "mean", "train.tokens": 0}
    name = bench.run(bench.adopting(SMOL, "de") | sampling).name
    generated = Path(bench.command("inspect", name, "tokenizer")["steps"]["generated"])
    start = bench.run(adopting | {"train.tokens": 0})
    cases = {
        "no training": {"train.tokens": 0},
        "ordinary": {},
        "the teacher's text": {
            "corpus.train": str(generated / "*.parquet"),
            "train.from": str(start.model),
            "init.method": "mean",
        },
        "the teacher's distribution": {"train.teacher": SMOL, "train.teacher_weight": 1.0},
    }
    large = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    passages = choose_passages(_documents(bench.text("en")), _DRAFT_PROMPTS, 200)
    prompts = AutoTokenizer.from_pretrained(SMOL)(passages, truncation=True, max_length=24, return_tensors="pt")
    options = {"do_sample": False, "min_new_tokens": _DRAFTED_TOKENS, "max_new_tokens": _DRAFTED_TOKENS}
    greedy = large.generate(**prompts, **options)
    torch.manual_seed(0)
    sampled = large.generate(**prompts, **options | {"do_sample": True, "top_k": 0})

    def chances(model: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
        return model(ids[:, :-1], logits_to_keep=_DRAFTED_TOKENS).logits.softmax(-1)

    def row(title: str, settings: Json) -> list[Any]:
        result = bench.run(adopting | settings)
        draft = AutoModelForCausalLM.from_pretrained(result.model, dtype=torch.float32)
        # Greedy speculation accepts what the large model would have written, and sampling the two models' overlap.
        matched = (chances(draft, greedy).argmax(-1) == greedy[:, -_DRAFTED_TOKENS:]).float().mean()
        overlap = torch.minimum(chances(draft, sampled), wanted).sum(-1).mean()
        assisted = large.generate(prompts["input_ids"][:1], assistant_model=draft, **options)
        return [
            title,
            _score(bench, result.model, "en"),
            f"{matched:.1%}",
            f"{overlap:.1%}",
            assisted[0].equal(greedy[0]),
        ]

    with torch.no_grad():
        wanted = chances(large, sampled)
        header = ["training", "bits per byte", "accepted, greedy", "accepted, sampling", "same text"]
        print_table(header, (row(*case) for case in cases.items()))
    print(f"\nWith its own tokenizer: {_score(bench, PYTHIA, 'en')}")


def _instruction_following(model: Path | str) -> Json:
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": instruction}] for instruction, _ in _INSTRUCTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    answers = network.generate(**batch, do_sample=False, max_new_tokens=_ANSWER_TOKENS)[
        :, batch["input_ids"].shape[1] :
    ]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    followed = sum(bool(re.search(pattern, text)) for (_, pattern), text in zip(_INSTRUCTIONS, texts, strict=True))
    ended = int((answers == tokenizer.eos_token_id).any(1).sum())
    return {"ended": ended, "followed": followed, "answers": texts}


def chat(bench: Bench) -> None:
    modes = {"extend": SMOL_TOKENS + 4096, "replace": 8192}

    def models() -> Iterator[tuple[str, Path | str]]:
        yield "its own tokenizer", INSTRUCT
        for mode, size in modes.items():
            settings = {"tokenizer.mode": mode, "tokenizer.vocab_size": size}
            base, sibling = bench.run(bench.learning(SMOL, "uk") | settings), bench.outputs / f"sibling-{mode}"
            if not sibling.exists():
                bench.command("export", base.name, sibling, "--sibling", INSTRUCT)
            yield f"{mode}, as a sibling", sibling
            yield f"{mode}, directly", bench.run(bench.learning(INSTRUCT, "uk") | settings).model

    def row(title: str, model: Path | str) -> list[Any]:
        answers = bench.remembered([str(model), _INSTRUCTIONS], lambda: _instruction_following(model))
        counts = (f"{answers[count]} of {len(_INSTRUCTIONS)}" for count in ("ended", "followed"))
        return [title, _score(bench, model, "uk"), *counts]

    header = ["SmolLM2-135M-Instruct", "Ukrainian", "answers ended", "instructions followed"]
    print_table(header, (row(*case) for case in models()))


def masked(bench: Bench) -> None:
    measures = ["bits_per_byte", "perplexity", "bytes_per_token", "parameters"]
    cases = {
        "replace": {},
        "replace, retok": {"init.method": "retok", "train.tokens": 0},
        "prune": {"tokenizer.mode": "prune", "tokenizer.vocab_size": 32768, "train.tokens": 0},
    }

    def rows() -> Iterator[list[Any]]:
        for title, settings in cases.items():
            shared = bench.learning("FacebookAI/xlm-roberta-base", "uk") | {"tokenizer.vocab_size": 8192}
            result = bench.run(shared | {"eval.passages": 6} | settings, "eval")
            metrics = json.loads((bench.outputs / "runs" / result.name / "eval/metrics.json").read_text())
            for name in ("source", "init", "trained") if title == "replace" else ("init",):
                yield [title, name, *map(metrics[name].get, measures)]

    print_table(["xlm-roberta-base", "", *measures], rows())


if __name__ == "__main__":
    main(__doc__, {part.__name__: part for part in (retention, supertokens, teacher, chat, masked)})
