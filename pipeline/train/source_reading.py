"""Having the source read the windows that training will begin with."""

from itertools import count

import numpy as np

from tokengraft.pipeline.align.pieces import new_or_piece
from tokengraft.pipeline.align.signal import compute_signal
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.model.loading import context_limit, load_model
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.teacher.alone import read_alone
from tokengraft.pipeline.teacher.reading import write_reading
from tokengraft.pipeline.teacher.retokenize import Retokenizer
from tokengraft.pipeline.teacher.translation import Translation
from tokengraft.pipeline.train.spec import TrainingSpec

_HELD_OUT_TOKENS = 1024


def read_as_teacher(spec: TrainingSpec) -> Json:
    """Of `spec.start`, only the tokenizer is read."""
    pairing, files = spec.pairing(), TokenFiles.open(spec.tokens)
    model, retokenize = load_model(spec.source, pairing.runtime), Retokenizer(pairing.source, pairing.target)
    windows = spec.windows(files, pairing.target, context_limit(model))
    training, left = [], spec.settings.reading_size
    for number in count():
        training.append(windows.training(range(number, number + 1)))
        if (left := left - max(windows.length, len(retokenize(training[-1][0]).ids))) <= 0:
            break
    read = np.concatenate([*training, windows.validation(_HELD_OUT_TOKENS)])
    is_held_out = np.arange(len(read)) >= len(training)

    pieces = compute_signal("pieces", pairing).links["pieces"]
    changing = new_or_piece(pairing, pieces) if pairing.extends else np.ones(len(pairing.target), bool)
    new = pieces.keep(pieces.sources < len(model.get_input_embeddings().weight)).of_rows(
        np.flatnonzero(pairing.shared < 0)
    )
    return write_reading(
        model,
        retokenize,
        Translation.count(retokenize, [*files.corpus, files.retain]),
        np.isin(np.arange(len(pairing.source)), pairing.shared[~changing]),
        spec.out,
        windows=read,
        is_retained=(np.diff([windows.replayed(number) for number in range(len(read) + 1)]) > 0) & ~is_held_out,
        is_held_out=is_held_out,
        changing=np.flatnonzero(changing),
        alone=read_alone(model, pairing.source.start, new.sources, new.counts).numpy(),
    )
