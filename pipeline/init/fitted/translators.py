"""A translation model's new embeddings: from the tokens that each translates, and otherwise from how it is spelled."""

from dataclasses import replace

import numpy as np
import torch
from anyascii import anyascii
from torch import Tensor
from torch.nn.functional import cross_entropy

from tokengraft.pipeline.align.translations import align_words
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, install_rows
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, update_configs
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.model.adapters.translator import Translator
from tokengraft.pipeline.model.lm_head import constant_direction, fold_bias
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.languages import Direction, Languages
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_FEWEST_ALIGNED = 3
_SENTENCES, _AT_ONCE = 32, 8
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)


def fit_translator_embeddings(graft: Graft, languages: Languages) -> Initialized:
    source, target = (languages.side(one, languages.own) for one in (graft.source, graft.target))
    spelled = Alignment.from_lists(
        [_pieces(source, token) if is_new else [] for token, is_new in zip(target.tokens, graft.new, strict=True)],
        len(source),
    )
    spelled = spelled.with_values(source.lengths[spelled.sources]).normalized()
    translated = _translations(graft, languages, target)
    rest = spelled.values * (1 - translated.row_sums()).clip(min=0)[spelled.targets]
    result = graft.mix(translated.followed_by(spelled.with_values(rest)))
    counts: Json = {"translated_tokens": int((translated.counts[graft.new] > 0).sum())}
    way = next((one for one in languages.directions if one.is_new and one.target == languages.own), None)
    if way and graft.texts.parallel:
        counts |= _calibrate(graft, result.rows, way, target)
    return replace(result, report=result.report | counts)


def _calibrate(graft: Graft, rows: Embeddings, way: Direction, target: Vocabulary) -> Json:
    """Changes the new rows of the LM head, so that their logits follow the tokens' frequencies, and then the context as
    far as that predicts the pairs. Together they stay as likely as they were, which spares the old directions."""
    model, states = graft.load_model(), list[Tensor]()
    install_rows(model, rows)
    update_configs(model, TokenIds(graft.source, graft.target), rows)
    translator, pairs = Translator(model, graft.target), graft.texts.parallel
    examples = translator.examples(way, *zip(*pairs[:: len(pairs) // _SENTENCES + 1], strict=True))
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.extend(given[0])):
        for first in range(0, len(examples), _AT_ONCE):
            translator.nats(examples[first : first + _AT_ONCE])
    hidden = torch.cat([own[: len(one.labels)] for own, one in zip(states, examples, strict=True)]).float().cpu()
    labels, new = np.concatenate([one.labels for one in examples]), np.flatnonzero(graft.new)
    if not (is_new := graft.new[labels]).any():
        return {}
    counts = np.bincount(target.stream([pair[1] for pair in pairs]), minlength=len(target))[new] + 0.5
    shares = torch.from_numpy(counts / counts.sum()).float()
    centre, constant = shares @ rows.head[new], constant_direction(hidden)

    def calibrated(strength: float) -> Tensor:
        offsets = strength * (rows.head[new] - centre)
        return fold_bias(centre + offsets, shares.log() - shares @ shares.log() - offsets @ hidden.mean(0), constant)

    wanted = torch.from_numpy(np.searchsorted(new, labels[is_new]))
    losses = {one: float(cross_entropy(hidden[is_new] @ calibrated(one).T, wanted)) for one in _STRENGTHS}
    rows.head[new] = calibrated(best := min(losses, key=losses.__getitem__))
    if rows.bias is not None:
        rows.bias[new] = shares @ rows.bias[new]
    return {"strength": best, "nats_by_strength": {str(one): round(loss, 3) for one, loss in losses.items()}}


def _pieces(source: Vocabulary, token: bytes) -> list[int]:
    """A token in a script that the source lacks is spelled in Latin letters, which keeps names and loanwords near."""
    ids = source.split(token)
    return ids if source.lengths[ids].sum() == len(token) else source.split(anyascii(token.decode()).encode())


def _translations(graft: Graft, languages: Languages, target: Vocabulary) -> Alignment:
    """The share of each token's uses in the pairs that translate each source token."""
    if not (pairs := graft.texts.parallel):
        return graft.no_links()
    known, new = (
        Alignment.from_lists([ids.tolist() for ids in side.encode(texts)], len(side))
        for side, texts in zip(
            (languages.side(graft.source, languages.pivot), target), zip(*pairs, strict=True), strict=True
        )
    )
    aligned = align_words(known, new, _FEWEST_ALIGNED)
    return aligned.with_values(aligned.values / np.bincount(new.sources, minlength=len(target))[aligned.targets])
