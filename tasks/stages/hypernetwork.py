"""The steps of `tokengraft hypernetwork`: sampled tokenizers, and the training."""

import shutil
from dataclasses import asdict, replace

from tokengraft.pipeline.config.hypernetwork import WORDS
from tokengraft.pipeline.system.json_files import Json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import train
from tokengraft.tasks.stages.corpus import Text, texts_of, weights_of
from tokengraft.tasks.step import Job, Need, Step

_SAMPLE_MB = 16


def step(inputs: Inputs, text: Text) -> Step:
    sampled = Step(
        "sampled",
        "tokenizer",
        _sample,
        version=2,
        settings=inputs.select("corpus.retain_share", "seed") | weights_of(inputs),
        inputs=inputs.fingerprint("model.tokenizer"),
        parents=text.needs("corpus", "retain"),
    )
    tokens = train.tokens_step(inputs, text, None, for_hypernetwork=True)
    parents = {"sampled": Need(sampled), "tokens": Need(tokens)} | text.needs_start
    return replace(train.training_step("hypernetwork", "train", inputs, inputs.workflow, parents), build=_train)


def _sample(job: Job) -> Json:
    """An encoder's tokenizers are made from each batch, so it needs none of this."""
    from tokengraft.pipeline.init.hypernetwork.word_counts import WordCounts
    from tokengraft.pipeline.tokenizer.build import request_for
    from tokengraft.pipeline.tokenizer.sampled import sample_tokenizers
    from tokengraft.pipeline.vocab.files import save_vocabulary

    if job.inputs.pin("model").is_task_model:
        write_json(job.out / WORDS, asdict(WordCounts([], [])))
        return {}
    workflow, texts, sizes = job.workflow, texts_of(job, _SAMPLE_MB), list[int]()
    write_json(job.out / WORDS, asdict(WordCounts.of([*texts.train, *texts.retain])))
    folder, share = job.inputs.folder("model", "tokenizer"), workflow.corpus.retain_share
    for vocabulary in sample_tokenizers(
        request_for(folder, texts, workflow.tokenizer, share, False, workflow.seed, None, ())
    ):
        (out := job.out / f"{len(sizes):02}").mkdir()
        save_vocabulary(vocabulary, out)
        sizes.append(len(vocabulary))
    return {"sizes": sizes}


def _train(job: Job) -> Json:
    shutil.copyfile(job.parents["sampled"] / WORDS, job.out / WORDS)
    return train.train(job.workflow, True, job)
