"""Having the source read the windows that training will begin with."""

import math
from itertools import count

import numpy as np
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import compute_signal, new_or_piece
from tokengraft.pipeline.data.bigrams import Bigrams, count_following
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.model.loading import context_limit, shared_model
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer, VocabularyProjection
from tokengraft.pipeline.teacher.cache import readable, write_reading
from tokengraft.pipeline.teacher.surprisal import read_alone, surprisal
from tokengraft.pipeline.train.spec import TrainingSpec

_HELD_OUT_TOKENS = 1024
_TRIAL_TOKENS = 512
_ENOUGH_USES = 16
# Of a bigram table's bits. A source that needs more teaches no better than the text, at three times the cost.
_KNOWS_THE_TEXT = 0.8


def read_as_teacher(spec: TrainingSpec) -> Json:
    """Of `spec.start`, only the tokenizer is read. Nothing is written if the source has nothing to teach."""
    pairing, files = spec.pairing(), TokenFiles.open(spec.tokens)
    model, retokenize = shared_model(spec.source, pairing.runtime), Retokenizer(pairing.source, pairing.target)
    windows = spec.windows(files, pairing.target, context_limit(model), pairing.added)
    # An extension is always taught, since its head is still the source's.
    if spec.settings.read_tokens is None and not pairing.extends:
        scores = _source_and_bigrams(model, retokenize, files, windows.validation(_TRIAL_TOKENS))
        if scores["source"] > _KNOWS_THE_TEXT * scores["bigram"]:
            return {"windows": 0, "bits_per_byte": scores}
    training, left, is_new = [], spec.settings.reading_size, pairing.shared < 0
    # Past the windows that training reads, more serve only the warm starts, which a few new tokens soon have enough of.
    uses = _ENOUGH_USES * is_new.sum() if pairing.extends and spec.settings.read_tokens is None else math.inf
    for number in count():
        training.append(windows.training(range(number, number + 1)))
        left -= max(windows.length, len(retokenize(training[-1][0]).ids))
        uses -= is_new[training[-1]].sum()
        if left <= 0 or (uses <= 0 and len(training) * windows.length >= spec.settings.tokens):
            break
    read = np.concatenate([*training, windows.validation(_HELD_OUT_TOKENS)])
    is_held_out = np.arange(len(read)) >= len(training)
    not_prose = [windows.replayed(n) + windows.chats(n) + windows.drills(n) for n in range(len(read) + 1)]

    pieces = compute_signal("pieces", pairing).links["pieces"]
    changing = new_or_piece(pairing, pieces) if pairing.extends else np.ones(len(pairing.target), bool)
    new = pieces.keep(pieces.sources < len(model.get_input_embeddings().weight)).of_rows(
        np.flatnonzero(pairing.shared < 0)
    )
    return write_reading(
        model,
        retokenize,
        VocabularyProjection.count(retokenize, [*files.corpus, files.retain]),
        np.isin(np.arange(len(pairing.source)), pairing.shared[~changing]),
        spec.out,
        windows=read,
        is_retained=(np.diff(not_prose) > 0) & ~is_held_out,
        is_held_out=is_held_out,
        changing=np.flatnonzero(changing),
        alone=read_alone(model, pairing.source.start, new.sources, new.counts).numpy(),
    )


def _source_and_bigrams(
    model: PreTrainedModel, retokenize: Retokenizer, files: TokenFiles, windows: np.ndarray
) -> dict[str, float]:
    """The bits per byte of each on these windows."""
    source, target = retokenize.source, retokenize.target
    spelled = [ids for window in windows if len(ids := readable(model, retokenize(window)).ids)]
    table = Bigrams.of(count_following(files.openings(), len(target)))
    bits = sum(float(one.sum()) for one in surprisal(model, source.start, spelled))
    counted = -np.log2(table.probabilities(windows[:, :-1].ravel(), windows[:, 1:].ravel())).sum()
    return {
        "source": round(bits / max(1, sum(int(source.lengths[ids].sum()) for ids in spelled)), 3),
        "bigram": round(float(counted / max(1, target.lengths[windows[:, 1:]].sum())), 3),
    }
