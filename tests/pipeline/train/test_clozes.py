"""Questions about a passage, which a chat model's extension is trained on."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from tokengraft import tasks
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.data.windows import Mix, Windows
from tokengraft.pipeline.model.adapters.language import Causal
from tokengraft.pipeline.model.softmax import VocabSubset
from tokengraft.pipeline.train.losses import Answers
from tokengraft.pipeline.train.student import Batch, Predictions
from tokengraft.pipeline.vocab.files import as_vocabulary

END = "<|endoftext|>"
TURN = "[{{ m.role[0] }}]{{ m.content }}" + END
TURNS = "{% for m in messages %}" + TURN + "{% endfor %}"
PROMPT = "{% if add_generation_prompt %}[a](hm){% endif %}"
THINKS_LAST = TURNS.replace("]{{", "]{% if loop.last and m.role != 'user' %}(hm){% endif %}{{") + PROMPT
LAST_TURNS = TURNS.replace("messages", "messages[:1] + messages[1:][-1:]")
ONE_TURN = "{% if messages | length > 2 %}{{ raise_exception('no') }}{% endif %}" + TURNS


def passages(common, letters, space):
    """Rare names, each after one of a few common words."""
    rng = np.random.default_rng(0)
    return space.join(word for _ in range(3000) for word in (rng.choice(common), "".join(rng.choice(letters, 4))))


LATIN = passages(["und", "der", "von"], list("abcfghiklmpqstwxyz"), " ")
JAPANESE = passages(["の", "は", "を"], list("アイウエオカキクケコサシスセソ"), "")


def windows_of(template, text, length=256, as_generated=np.asarray):
    tokenizer = tiny.byte_level([text], 400)
    tokenizer.chat_template = template
    vocabulary = as_vocabulary(tokenizer)
    stream = vocabulary.encode([text])[0]
    files = TokenFiles([stream], [1.0], stream[:0], stream[:0])
    return Windows(files, vocabulary, length, TrainSettings(), 0, 0, Mix(questions=0.5, as_generated=as_generated))


def answers_in(windows, number):
    """The window's text, and that of each marked stretch which it holds whole."""
    ids, is_answer = windows.training([number])[0], windows.answers([number])[0]
    cuts = np.flatnonzero(np.diff(is_answer)) + 1
    parts = [windows.vocabulary.tokenizer.decode(part.tolist(), False) for part in np.split(ids, cuts)]
    return parts[0], parts[1:-1:2]


@pytest.mark.parametrize("template", [TURNS, THINKS_LAST, LAST_TURNS, ONE_TURN])
@pytest.mark.parametrize("text", [LATIN, JAPANESE], ids=["spaced", "unspaced"])
def test_what_is_marked_is_a_phrase_of_the_passage_and_the_end_of_its_turn(template, text):
    windows, found = windows_of(template, text), 0
    assert not windows.answers(range(0, 40, 2)).any()
    for number in range(1, 40, 2):
        prompt, answers = answers_in(windows, number)
        assert not windows.is_prose(number)
        assert not answers or prompt.endswith("[a](hm)" if template is THINKS_LAST else "[a]")
        assert all(answer.endswith(END) and answer.removesuffix(END) in prompt for answer in answers)
        assert not any(re.search(r"\b(und|der|von)\b|[のはを]", answer) for answer in answers)
        found += len(answers)
    assert found >= 10


def test_a_question_does_not_hold_its_answer():
    windows = windows_of(TURNS, LATIN)
    text = windows.vocabulary.tokenizer.decode(windows.training(range(1, 40, 2)).ravel().tolist(), False)
    later = re.findall(rf"\[u\]([a-zA-Z ]{{1,40}})\?{re.escape(END)}\[a\]([a-z ]+){re.escape(END)}", text)
    assert later and not any(set(answer.split()) & set(question.lower().split()) for question, answer in later)


def test_an_answer_is_in_the_tokens_that_are_generated():
    windows = windows_of(TURNS, LATIN, as_generated=np.zeros_like)
    ids, is_answer = windows.training(range(20)), windows.answers(range(20))
    assert is_answer.any() and not ids[is_answer].any()


def test_a_window_is_the_same_on_any_day():
    assert answers_in(windows_of("{{ strftime_now('%Y-%m-%d') }}" + TURNS, LATIN), 1)[0].startswith("2025-01-01[u]")


@pytest.mark.parametrize(("template", "length"), [(TURNS + PROMPT, 256), ("long " * 200 + TURNS, 256), (TURNS, 32)])
def test_none_is_asked_where_the_model_must_think_first_or_the_window_has_no_room(template, length):
    windows = windows_of(template, LATIN, length)
    assert windows.questions(100) == 0 and all(map(windows.is_prose, range(100)))


def test_the_loss_counts_the_answers_alone(source_tokenizer):
    vocabulary, ids = as_vocabulary(source_tokenizer), np.arange(8).reshape(2, 4)
    batch = Batch(ids, vocabulary, Causal().examples(ids, vocabulary))
    block = Predictions(slice(2, 8), -torch.arange(8.0).expand(6, 8), VocabSubset.shortlist(np.arange(8)))
    assert Answers()(block, None, batch) == 0
    assert Answers()(block, None, replace(batch, is_answer=np.isin(ids, [1, 3, 6]))) == 3 + 6


@pytest.mark.parametrize(("template", "is_asked"), [(TURNS, True), (None, False)])
def test_only_a_chat_models_extension_is_asked(workflow, tmp_path, english, template, is_asked):
    tokenizer = tiny.byte_level(english)
    tokenizer.chat_template = template
    settings = {"model": str(tiny.save(tmp_path / "source", tokenizer, tiny.model(tokenizer)))}
    settings |= {"tokenizer.mode": "extend", "tokenizer.vocab_size": 360, "tokenizer.priced_tokens": 256}
    settings |= {"init.method": "retok", "corpus.generated_tokens": 256, "train.sequence_length": 96}
    tasks.run(workflow, settings=settings | {"train.tokens": 1536}, name="t", outputs=tmp_path / "o", until="train")
    assert ("question_tokens" in json.loads((tmp_path / "o/runs/t/train/report.json").read_text())) is is_asked
