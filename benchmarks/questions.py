"""A chat model's F1 on questions about a passage.

Its first question is shown with the answer, which holds a small model to short answers in the passage's language. The
others are answered greedily, each in a conversation of its own.
"""

import inspect
import json
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise, takewhile
from pathlib import Path

import numpy as np
import torch
from runner import Json
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

INSTRUCTION = "Reply with only a few words, copied from the text."
_MOST_TOKENS, _PASSAGES_PER_BATCH = 16, 5

Passage = list[Json]
"""Its questions, each with `context`, `question` and `answers`."""


def batches_in(path: Path) -> list[list[Passage]]:
    """Passages of like length are together, so that there is little padding."""
    rows = map(json.loads, path.read_bytes().splitlines())
    passages = [list(own) for _, own in groupby(rows, key=lambda row: row["context"])]
    passages.sort(key=lambda passage: len(passage[0]["context"]))
    return [passages[i : i + _PASSAGES_PER_BATCH] for i in range(0, len(passages), _PASSAGES_PER_BATCH)]


def f1(answer: str, truths: Sequence[str]) -> float:
    """Against the nearest true answer. It counts pairs of characters, since not every script marks its words."""

    def pairs(text: str) -> Counter[tuple[str, str]]:
        return Counter(pairwise([" ", *(character for character in text.lower() if character.isalnum())]))

    given = pairs(answer)
    return max(2 * (given & true).total() / ((given + true).total() or 1) for true in map(pairs, truths))


def f1_lost(source: Sequence[Sequence[float]], result: Sequence[Sequence[float]]) -> tuple[float, float]:
    """From each passage's F1s. The standard error is over passages, since their questions fail together."""
    losses = np.array([np.mean(before) - np.mean(after) for before, after in zip(source, result, strict=True)])
    return losses.mean(), losses.std(ddof=1) / len(losses) ** 0.5


def ask(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, passages: Sequence[Passage]) -> list[list[Json]]:
    """Each scored question's `answer` and `f1`, by passage."""
    replies = iter(greedy_replies(model, [prompts_of(tokenizer, one) for one in passages], tokenizer.eos_token_id))

    def marked(row: Json) -> Json:
        answer = tokenizer.decode(next(replies), skip_special_tokens=True).strip()
        return {"answer": answer, "f1": f1(answer, row["answers"])}

    return [list(map(marked, passage[1:])) for passage in passages]


def prompts_of(tokenizer: PreTrainedTokenizerBase, passage: Passage) -> list[list[int]]:
    example, prompts = passage[0], []
    for row in passage[1:]:
        turns = f"{row['context']}\n\n{INSTRUCTION}\nQuestion: {example['question']}", example["answers"][0]
        roles = zip(("user", "assistant", "user"), (*turns, row["question"]), strict=True)
        chat = [{"role": role, "content": text} for role, text in roles]
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    return prompts


@torch.inference_mode()
def greedy_replies(model: PreTrainedModel, groups: Sequence[list[list[int]]], stop: int) -> list[list[int]]:
    """To every prompt of every group. The opening that a group shares, which holds its passage, is read once."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def read(ids: Tensor, mask: Tensor, cache: object) -> tuple[Tensor, object]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        options = {"attention_mask": mask, "position_ids": positions, keyword: cache}
        output = model(ids, use_cache=True, logits_to_keep=1, **options)
        return output.logits.argmax(-1), getattr(output, keyword)

    def padded(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=model.device)
        return ids.clamp(min=0), (ids >= 0).long()

    def shared(group: list[list[int]]) -> list[int]:
        columns = zip(*(prompt[:-1] for prompt in group), strict=False)
        return [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]

    openings = list(map(shared, groups))
    owners = [i for i, group in enumerate(groups) for _ in group]
    ids, mask = padded(openings)
    _, cache = read(ids, mask, None)
    cache.reorder_cache(torch.tensor(owners))
    ids, asked = padded([prompt[len(openings[i]) :] for i, group in enumerate(groups) for prompt in group])
    mask, rows, replies = torch.cat([mask[owners], asked], 1), list(range(len(owners))), [[] for _ in owners]
    for _ in range(_MOST_TOKENS):
        ids, cache = read(ids, mask, cache)
        if not (going := torch.where(ids[:, 0] != stop)[0].tolist()):
            break
        if len(going) < len(rows):
            cache.reorder_cache(torch.tensor(going))
        ids, mask, rows = ids[going], torch.nn.functional.pad(mask[going], (0, 1), value=1), [rows[i] for i in going]
        for row, token in zip(rows, ids[:, 0].tolist(), strict=True):
            replies[row].append(token)
    return replies
