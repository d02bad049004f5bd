import numpy as np
import pytest
import tiny
import torch
from families import CYRILLIC
from scipy.stats import binomtest

from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.data.windows import Mix, Windows
from tokengraft.pipeline.evaluate.generation import LanguageProfile, has_drifted, repetition, score_generation
from tokengraft.pipeline.evaluate.instructions import WORDINGS, instructions, tool_requests
from tokengraft.pipeline.model.generation import TextGenerator
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.files import as_vocabulary


def test_a_batch_of_unequal_prompts_gives_what_generate_gives_each(source_model, source_tokenizer):
    vocabulary = as_vocabulary(source_tokenizer)
    prompts = vocabulary.encode(["the cat sees the house. a dog", "the cat sees", "the cat sees a green tree"])
    written = TextGenerator(source_model, vocabulary).generate(prompts, 8, stops=np.zeros(len(vocabulary), bool))
    for prompt, ids in zip(prompts, written, strict=True):
        whole = source_model.generate(
            torch.from_numpy(prompt)[None], do_sample=False, max_new_tokens=8, eos_token_id=-1, pad_token_id=0
        )
        assert ids.tolist() == whole[0, len(prompt) :].tolist()


def test_a_text_ends_with_its_first_stop(source_model, source_tokenizer):
    vocabulary = as_vocabulary(source_tokenizer)
    decoder, prompts = TextGenerator(source_model, vocabulary), vocabulary.encode(["the cat"])
    (free,) = decoder.generate(prompts, 8)
    (stopped,) = decoder.generate(prompts, 8, stops=np.arange(len(vocabulary)) == free[3])
    assert stopped.tolist() == free[: free.tolist().index(free[3]) + 1].tolist()


@pytest.mark.parametrize("language", WORDINGS)
def test_no_instruction_is_followed_by_saying_nothing_of_it(language):
    made = instructions(language, ["the teacher paints another house"], 10)
    assert {one.kind for one in made} == {"word", "phrase", "count", "sum", "json"}
    assert not any(one.is_followed(reply) for one in made for reply in ("", "I am sorry.", "1. x", "{}"))


def test_right_replies_are_accepted():
    made = {one.kind: one for one in instructions("en", ["we do see an apple"], 5)}
    assert made["word"].is_followed("apple") and not made["word"].is_followed("apples")
    assert made["phrase"].is_followed("Sure: we do see an apple.")
    assert made["json"].is_followed('```json\n{"name": "apple"}\n```') and not made["json"].is_followed(
        '{"name": "apple"'
    )
    assert sum(made["count"].is_followed("".join(f"{i + 1}. x\n" for i in range(n))) for n in range(9)) == 1
    assert sum(made["sum"].is_followed(f"It is {n}.") for n in range(30)) == 1


@pytest.mark.parametrize(
    ("written", "unclosed_counts"),
    [("<call>{{ call.function | tojson }}</call>", False), ("{{ raise_exception('no calls') }}", True)],
)
def test_a_tool_call_needs_the_markers_of_its_template(english, written, unclosed_counts):
    tokenizer = tiny.byte_level(english, specials=(tiny.END, "<call>", "</call>", "<turn>"))
    turn = "<turn>{{ m.content }}{% for call in m.tool_calls %}" + written + "{% endfor %}"
    tokenizer.chat_template = "Use <call></call>.{% for m in messages %}" + turn + "{% endfor %}"
    requests = tool_requests(ChatEncoder(as_vocabulary(tokenizer)))
    call = '<call>{"name": "get_weather", "arguments": {"city": "Lisbon"}}'
    assert [one.is_followed(call + "</call>") for one in requests] == [True, False, False, False]
    assert requests[0].is_followed(call) == unclosed_counts


def test_a_loop_repeats_and_prose_does_not():
    assert repetition(b"I am here to help. " * 20) > 0.9
    assert repetition(b"The ferry leaves before sunrise, and our neighbour repairs bicycles.") == 0


def test_drift_is_leaving_the_prompts_language(english):
    languages = [LanguageProfile(CYRILLIC[:50]), LanguageProfile(english)]
    assert not has_drifted(languages, english[0], english[1])
    assert has_drifted(languages, english[0], CYRILLIC[55])
    assert has_drifted(languages, CYRILLIC[54], english[1])


def test_scores_worked_out_on_paper():
    def text(tokens, **more):
        counts = {"bytes": 40, "tokens": tokens, "new_tokens": 20 - tokens, "fewest_tokens": 10, "source_tokens": 20}
        return (
            {"prompt": "a", "text": "b", "broken": False, "kind": "json", "stopped": True, "followed": True}
            | counts
            | more
        )

    def model(tokens, **more):
        own = [text(tokens, source_nats=1), text(tokens, source_nats=1, **more)]
        return {"continuations": [own], "copies": [own], "chat.old": [own[:1]], "chat.new": [own[1:]]}

    written = {"source": model(20), "trained": model(16, broken=True, stopped=False, followed=False)}
    scores = score_generation(written, [LanguageProfile(tiny.documents(tiny.ENGLISH))], saved=0.5)["trained"]
    expected = {"new_token_share": 0.25, "bytes_per_token": 2.5, "allowed_bytes_per_token": 4, "saving_shown": 0.4}
    expected |= dict.fromkeys(("broken_utf8", "stopped", "followed", "copied", "json"), 0.5)
    assert {key: scores[key] for key in expected} == expected
    assert (scores["chat"]["old"]["stopped"], scores["chat"]["new"]["stopped"]) == (1, 0)
    assert scores["copied_interval"] == pytest.approx(binomtest(1, 2).proportion_ci(method="wilson"), abs=1e-4)
    longer = {name: {kind: 4 * rounds for kind, rounds in own.items()} for name, own in written.items()}
    surer = score_generation(longer, [LanguageProfile(tiny.documents(tiny.ENGLISH))], saved=0.5)["trained"]
    assert surer["copied_interval"][0] > surer["copied_floor"] == scores["copied_interval"][0]


def test_a_drill_says_its_scraps_twice_and_none_comes_after_the_last_that_is_taught(source_tokenizer):
    files = TokenFiles([np.arange(1000, 9000)], [1.0], np.arange(500), np.full(50, 3))
    windows = Windows(
        files,
        as_vocabulary(source_tokenizer),
        128,
        TrainSettings(repeated_spans=0),
        0,
        0,
        Mix(drills=0.5, drills_until=10),
    )
    repeats = [len(window) - len(set(window)) > 32 for window in windows.training(range(20)).tolist()]
    assert repeats == [False, True] * 5 + [False] * 10
    assert (windows.training(range(1, 2)) < 500).any()


def test_a_fifth_of_training_windows_open_with_a_conversation(source_tokenizer):
    chats = [np.array([7, 8, 9]), np.array([7, 10])]
    files = TokenFiles([np.full(500, 3)], [1.0], np.zeros(0), np.full(50, 3), chats)
    windows = Windows(files, as_vocabulary(source_tokenizer), 8, TrainSettings(), 0.1, 0, Mix(chats=0.2)).training(
        range(50)
    )
    assert np.bincount(windows[:, 0]).tolist() == [0, 0, 0, 40, 0, 0, 0, 10]
