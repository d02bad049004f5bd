"""What each kind of job costs and keeps: teachers and drafts, chat models, masked models."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from runner import INSTRUCT, NO_GRADIENT, PYTHIA, SIZES, SMOL, Bench, Json, main, print_table, read_documents
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tokengraft.pipeline.evaluate.passages import choose_passages

MASKED = "FacebookAI/xlm-roberta-base"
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


def teacher(bench: Bench) -> None:
    adopting = bench.learning(PYTHIA, "en") | {"tokenizer.mode": "adopt", "tokenizer.from": SMOL}
    # Any run on the teacher leaves a sample of its text in the store. This one is enough to train on without repeats.
    sampling = {"corpus.generated_tokens": 24576, "init.method": "mean"} | NO_GRADIENT
    name = bench.run(bench.adopting(SMOL, "de") | sampling).name
    generated = Path(bench.command("inspect", name, "tokenizer")["steps"]["generated"])
    start = bench.run(adopting | NO_GRADIENT)
    cases = {
        "no training": NO_GRADIENT,
        "ordinary": {},
        "the teacher's text": {
            "corpus.train": str(generated / "*.parquet"),
            "train.from": str(start.model),
            "init.method": "mean",
        },
        "the teacher's distribution": {"train.teacher": SMOL, "train.teacher_weight": 1.0},
    }
    large = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    passages = choose_passages(read_documents(bench.text("en")), _DRAFT_PROMPTS, 200)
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
        return [title, result.scores["bits_per_byte"], f"{matched:.1%}", f"{overlap:.1%}", assisted[0].equal(greedy[0])]

    with torch.no_grad():
        wanted = chances(large, sampled)
        header = ["training", "bits per byte", "accepted, greedy", "accepted, sampling", "same text"]
        print_table(header, (row(*case) for case in cases.items()))
    print(f"\nWith its own tokenizer: {start.metrics['source']['bits_per_byte']}")


def _instruction_following(model: Path | str) -> tuple[int, int]:
    """How many answers end, and how many follow their instruction."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": instruction}] for instruction, _ in _INSTRUCTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    chats_with_answers = network.generate(**batch, do_sample=False, max_new_tokens=_ANSWER_TOKENS)
    answers = chats_with_answers[:, batch["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    followed = sum(bool(re.search(pattern, text)) for (_, pattern), text in zip(_INSTRUCTIONS, texts, strict=True))
    ended = int((answers == tokenizer.eos_token_id).any(1).sum())
    return ended, followed


def chat(bench: Bench) -> None:
    def row(title: str, model: Path | str, scores: Json) -> list[Any]:
        counts = (f"{count} of {len(_INSTRUCTIONS)}" for count in _instruction_following(model))
        return [title, scores["bits_per_byte"], *counts]

    def as_it_is(title: str, model: Path | str) -> list[Any]:
        """`eval` scores a model that no run made as the source of the cheapest run."""
        cheapest = NO_GRADIENT | {"init.method": "mean", "corpus.retain": str(bench.text("en"))}
        return row(title, model, bench.run(bench.adopting(str(model), "uk") | cheapest).metrics["source"])

    def rows() -> Iterator[list[Any]]:
        yield as_it_is("its own tokenizer", INSTRUCT)
        for mode, size in {"extend": SIZES[SMOL] + 4096, "replace": 8192}.items():
            settings = {"tokenizer.mode": mode, "tokenizer.vocab_size": size}
            base = bench.run(bench.learning(SMOL, "uk") | settings)
            sibling = bench.outputs / "siblings" / base.model.name
            if not sibling.exists():
                bench.command("export", base.name, sibling, "--sibling", INSTRUCT)
            yield as_it_is(f"{mode}, as a sibling", sibling)
            direct = bench.run(bench.learning(INSTRUCT, "uk") | settings)
            yield row(f"{mode}, directly", direct.model, direct.scores)

    print_table(["SmolLM2-135M-Instruct", "Ukrainian", "answers ended", "instructions followed"], rows())


def masked(bench: Bench) -> None:
    measures = ["bits_per_byte", "perplexity", "bytes_per_token", "parameters"]
    cases = {
        "replace": {},
        "replace, retok": {"init.method": "retok", "train.tokens": 0},
        "prune": {"tokenizer.mode": "prune", "tokenizer.vocab_size": 32768, "train.tokens": 0},
    }

    def rows() -> Iterator[list[Any]]:
        for title, settings in cases.items():
            shared = bench.learning(MASKED, "uk") | {"tokenizer.vocab_size": 8192, "eval.passages": 6}
            metrics = bench.run(shared | settings).metrics
            for name in ("source", "init", "trained") if title == "replace" else ("init",):
                yield [title, name, *map(metrics[name].get, measures)]

    print_table(["xlm-roberta-base", "", *measures], rows())


if __name__ == "__main__":
    main(__doc__, teacher, chat, masked)
