"""Tokens that are read and never generated: in the LM head they get a row that no sampler will choose."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from tokengraft.pipeline.checkpoint.embeddings import Embeddings, weighted_rows
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.model.lm_head import LMHead, LogitRule
from tokengraft.pipeline.model.loading import context_limit, final_hidden
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.teacher.surprisal import sample_passages
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# In nats: how unlikely the new tokens together are made after a typical state, and at least after each one tried.
_AIM, _DEPTH = 100.0, 25.0
_MOST_PROBABILITY = 1e-6
# Keeps the row short enough to survive being quantized.
_EVEN_RIDGE, _RIDGE = 1e-3, 0.01
# Of a soft cap, which no logit quite reaches.
_LOWEST_SHARE = -0.995
_SILENT_BIAS = -1e4
# So many of each for every 1,024 of the model's width.
_STATES, _RANDOM_BATCHES = 1024, 4
_RANDOM_WINDOWS, _RANDOM_LENGTH = 32, 16
_LOOPS, _LOOP_LENGTH = 16, 64
_ASKED, _FACT = {"role": "user", "content": "When was the harbour built?"}, "It was built in three stages, from 1840."
_ANSWER = {"role": "assistant", "content": _FACT}
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_TOOL = {"type": "function", "function": {"name": "search", "description": "Search the web", "parameters": _QUERY}}
_CALL = {"type": "function", "function": {"name": "search", "arguments": {"query": "harbour"}}}
_SPECIAL_CHATS: list[tuple[list[Json], Json]] = [
    (
        [_ASKED, _ANSWER | {"content": "", "tool_calls": [_CALL]}, {"role": "tool", "content": _FACT}, _ANSWER],
        {"tools": [_TOOL]},
    ),
    ([_ASKED, _ANSWER], {"documents": [{"title": "The harbour", "text": _FACT}]}),
    ([{"role": "system", "content": "Answer briefly."}, _ASKED], {"add_generation_prompt": True}),
]


@torch.no_grad()
def silent_row(graft: Graft) -> Tensor:
    """An LM head with a bias needs no more than that.

    Without one, a model keeps some blend of its state's dimensions nearly constant, and the row is made of that blend.
    It then holds after text of other kinds too, where a row that only just silences the states tried does not.
    """
    row = graft.mean_rows().head[0]
    if graft.stored_rows.bias is not None:
        return row
    states, totals, cap = _read(graft)
    give_back_memory(cycles=True)
    count = max(1, int(graft.read_only.sum()))
    highest = totals - math.log(count) - _DEPTH
    if cap:
        if count * (_LOWEST_SHARE * cap - totals).exp().max() > _MOST_PROBABILITY:
            raise InputError(
                f"This model caps its logits at {cap:g}, so {count} new tokens cannot be kept from being generated; "
                "remove tokenizer.read_only, or with tokenizer.reading_share set init.untie to false."
            )
        highest = cap * (highest / cap).clamp(min=_LOWEST_SHARE).atanh()
    row = row + _even_change(states, states @ row - highest + _AIM - _DEPTH)
    return row + _least_change(states, states @ row - highest)


def with_silent_head(result: Initialized, graft: Graft, silent: Tensor) -> Initialized:
    """Where no new token is written, the rest of the LM head is the source's."""
    rows, stored, is_silent = result.rows, graft.stored_rows, torch.from_numpy(graft.read_only)
    if graft.unmerge:
        own = result.weights.get("head", graft.no_links())
        own = own.keep(~graft.read_only[own.targets])
        head, bias = rows.head.clone() if rows.tied else rows.head, rows.bias
    else:
        own = graft.usable(graft.no_links())
        head, bias = weighted_rows(own, stored.head), None if stored.bias is None else weighted_rows(own, stored.bias)
    head[is_silent] = silent
    bias = None if bias is None else bias.masked_fill(is_silent, _SILENT_BIAS)
    return replace(result, rows=Embeddings(rows.input, head, bias), weights=result.weights | {"head": own})


def _read(graft: Graft) -> tuple[Tensor, Tensor, float | None]:
    """Last states, scaled; the log of their softmax's sum; and the logits' cap.

    Random tokens stand for text of every other kind.
    """
    model, source, draw = graft.load_model(), graft.source, np.random.default_rng(graft.settings.seed)
    times, limit, rule = math.ceil(graft.stored_rows.head.shape[1] / 1024), context_limit(model), LogitRule.of(model)
    parts = graft.texts.train, graft.texts.retain
    texts = [text for part in parts for text in sample_passages(model, source, part, times * _STATES // 2)]
    batches = [np.append(source.start, ids)[None] for ids in source.encode(texts)]
    # A text that only repeats a common word sends a model into states of their own.
    loops = [f"{word} " * _LOOP_LENGTH for word, _ in Counter(" ".join(texts).split()).most_common(_LOOPS)]
    batches += [ids[None, : min(_LOOP_LENGTH, limit)] for ids in source.encode(loops) if len(ids)]
    batches += [ids[None, :limit] for ids in _chats(source, texts)]
    shape = times * _RANDOM_BATCHES, _RANDOM_WINDOWS, min(_RANDOM_LENGTH, limit)
    batches += list(draw.choice(np.flatnonzero(graft.trained), shape))
    states = torch.cat(
        [
            final_hidden(model, input_ids=torch.from_numpy(ids).to(model.device)).flatten(0, 1)
            for ids in track(batches, "silencing new tokens")
        ]
    )
    totals = torch.cat([logits.logsumexp(1) for _, logits in LMHead(model).logits(states)])
    return states.float().cpu() * rule.scale, totals.cpu(), rule.cap


def _chats(source: Vocabulary, texts: list[str]) -> list[np.ndarray]:
    """Parts of the texts as turns, and then all else that the template can render.

    A model was never trained to predict the template's own instructions, and its states there are like no others.
    """
    chat, chats = ChatEncoder(source), []
    turns = [
        [
            {"role": "user", "content": asked[: len(asked) // 4]},
            {"role": "assistant", "content": reply[len(reply) // 2 :]},
        ]
        for asked, reply in pairwise(texts + texts[:1])
    ]
    for messages, options in [*((one, {}) for one in turns), *_SPECIAL_CHATS] if chat.vocabulary.is_chat else ():
        with suppress(Exception):  # a template may raise anything
            chats.append(chat.encode_rendered(chat.apply_template(messages, **options)))
    return chats


def _even_change(states: Tensor, excess: Tensor) -> Tensor:
    """To a row, that lowers its logit at each state by about the excess there: a ridge regression."""
    precise = states.double()
    moments = precise.T @ precise
    moments.diagonal().add_(_EVEN_RIDGE * moments.diagonal().mean())
    return -torch.linalg.solve(moments, precise.T @ excess.double()).float()


def _least_change(states: Tensor, excess: Tensor) -> Tensor:
    """To a row, that lowers its logit at each state by at least the excess there."""
    size = float(states.norm(dim=1).median())
    unit, wanted = states.double().numpy() / size, excess.double().numpy()

    def cost(change: np.ndarray) -> tuple[float, np.ndarray]:
        left = (wanted + unit @ change).clip(min=0)
        return left @ left + _RIDGE * change @ change, 2 * (left @ unit + _RIDGE * change)

    found = minimize(cost, np.zeros(unit.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 500})
    return torch.from_numpy(found.x / size).float()
