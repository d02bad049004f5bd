"""What `replace` keeps of a chat model's vocabulary: the words of its template, and the commonest of its replies.

Spelled anew, these are text that it was never tuned on, and it loses track of whose turn it is and when to stop.
"""

from contextlib import suppress

import numpy as np

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.editing import rearranged, with_tokens
from tokengraft.pipeline.tokenizer.prune import essential, pruning_base, removal_order
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SHARE, _LIKELY_SIZE = 0.25, 8192
_TURNS = [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}]


def with_chat_core(start: Vocabulary, request: Request) -> Vocabulary:
    """`start` is a byte-level alphabet. It gains a quarter of its room from the source, with the source's merges."""
    if request.kind != "causal" or not request.retain_share or request.source.family != "byte-level BPE":
        return start
    if not ChatEncoder(request.source).has_template:
        return start
    source = pruning_base(request.source)
    # The sample is small, so Zipf's law over the order of merges speaks for it as much again.
    counts = np.bincount(source.stream(request.texts.retain), minlength=len(source)).astype(float)
    zipf = 1 / np.arange(256, 256 + len(source))
    counts += zipf * max(1, counts.sum()) / zipf.sum()
    with suppress(InputError):
        counts[ChatEncoder(source).encode(_TURNS)] += counts.sum()
    removals, _ = removal_order(source, counts, essential(source, keep_characters=False))
    room = int(_SHARE * ((request.settings.size or _LIKELY_SIZE) - len(start)))
    core = rearranged(source, np.delete(np.arange(len(source)), removals[: max(0, len(removals) - room)]).tolist())
    merges = core.definition["model"]["merges"]
    names = dict.fromkeys(left + right for left, right in merges)
    grown = with_tokens(start, [name for name in names if start.tokenizer.token_to_id(name) is None]).definition
    return start.redefined(grown | {"model": grown["model"] | {"merges": merges}})
