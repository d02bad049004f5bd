"""Sentences around each of a glossary's terms, so that fitting and training meet even the rare ones."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np

from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.data.sentences import sentences_in, spread_sentences
from tokengraft.pipeline.model.decoding import Decoder
from tokengraft.pipeline.teacher.generated_text import CHAT_TEMPERATURE, plain_text
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_MOST_PER_TERM, _FEWEST_PER_TERM = 8, 2
_USUAL_TOTAL = 512
_WRITTEN_TOKENS = 24
_OPENING_CHARACTERS = 60
# The second is how the term's token without a space is met.
_JOINTS = ("{} {}", "{}\n{}", "{} {}", "{} {}")


def gather_contexts(
    target: Vocabulary, terms: Sequence[str], texts: CorpusSample, decoder: Callable[[], Decoder] | None
) -> tuple[list[str], dict[str, int]]:
    """The contexts, and for each term how many of its own had to be made up.

    A causal source writes on from a sentence's opening and the term. For any other, the sentence goes on as it was.
    """
    wanted = int(np.clip(_USUAL_TOTAL // max(1, len(terms)), _FEWEST_PER_TERM, _MOST_PER_TERM))
    found = _in_corpus(target, terms, texts.train, wanted)
    lacking = [(term, joint) for term in terms for joint, _ in zip(cycle(_JOINTS), range(wanted - len(found[term])))]
    hosts = spread_sentences(texts.train, max(1, len(lacking)), run=1)
    openings, endings = [], []
    for (term, joint), host in zip(lacking, cycle(hosts)):
        cut = host[:_OPENING_CHARACTERS].rfind(" ", 0, len(host) // 2 + 1)
        openings.append(joint.format(host[:cut] if cut > 0 else host[:_OPENING_CHARACTERS], term))
        endings.append(host[cut:] if cut > 0 else "")
    if decoder and openings:
        writer = decoder()
        source = writer.vocabulary
        prompts = [np.append(source.start, ids) for ids in source.encode(openings)]
        written = writer.write(prompts, _WRITTEN_TOKENS, CHAT_TEMPERATURE)
        # Decoded together, since some decoders drop a text's first space.
        made = [plain_text(source, np.append(prompt[1:], ids)) for prompt, ids in zip(prompts, written, strict=True)]
    else:
        made = [opening + ending for opening, ending in zip(openings, endings, strict=True)]
    contexts = [*(sentence for own in found.values() for sentence in own), *made]
    return contexts, {term: wanted - len(own) for term, own in found.items()}


def _in_corpus(target: Vocabulary, terms: Sequence[str], texts: Sequence[str], most: int) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {term: [] for term in terms}
    # Where a script has no spaces, running text holds the term's token without one.
    spaced = [int(ids[-1]) for ids in target.encode([f"a {term}" for term in terms])]
    named = {
        i: term
        for term, own in zip(terms, spaced, strict=True)
        for i in (target.index.get(target.tokens[own].lstrip(), own), own)
    }
    sentences = list(sentences_in(texts))
    encoded = target.encode(sentences)
    ids, owners = np.concatenate(encoded), np.repeat(np.arange(len(encoded)), list(map(len, encoded)))
    hits = np.isin(ids, list(named))
    pairs = np.unique(np.stack([ids[hits], owners[hits]], 1), axis=0)
    for token, owner in pairs[np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0]) < most].tolist():
        found[named[token]].append(sentences[owner])
    return {term: list(dict.fromkeys(own))[:most] for term, own in found.items()}
