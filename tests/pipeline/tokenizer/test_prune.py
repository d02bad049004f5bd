"""`prune` keeps what the corpus happens to lack but its language needs."""

import random

import families
import numpy as np
import pytest
from families import Stage, babble, pieces_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokengraft.pipeline.corpus.folder import CorpusSample, Language

OURS, NEIGHBOURS, FOREIGN = "aeinrst", "oukwlmp", "абвгдеж"
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


def lexicon(letters, seed):
    draw = random.Random(seed)
    return list(dict.fromkeys("".join(draw.choices(letters, k=draw.randint(4, 7))) for _ in range(1000)))


def domain(words, seed, tokens=4000):
    draw = random.Random(seed)
    return [" ".join(draw.choices(words, 1 / np.arange(5, len(words) + 5), k=100)) for _ in range(tokens // 100)]


def multilingual(stage, seed):
    """Like XLM-R's, with more characters than a small vocabulary can hold. Our language is the rarest in it."""
    lexicons = [lexicon(letters, seed) for letters in (OURS, NEIGHBOURS, FOREIGN)]
    pieces = [(name, -9.0) for name in (*"▁", *OURS, *NEIGHBOURS, *FOREIGN, *map(chr, range(0x4E00, 0x5200)))]
    pieces += [
        (f"▁{word}", -4 - np.log(5 + rank) + (word[0] not in OURS)) for own in lexicons for rank, word in enumerate(own)
    ]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), *pieces, *((chr(0x1F400 + i), -15) for i in range(200))], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return stage.write(tokenizer, {}, {"architectures": ["BertModel"]}), lexicons


def whole(vocabulary, words):
    return np.mean([f"▁{word}" in vocabulary.names for word in words])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_words_of_another_domain_stay_and_those_of_other_languages_go(stage, seed):
    folder, (ours, neighbours, foreign) = multilingual(stage, seed)
    texts = CorpusSample(domain(ours[::2], seed), domain(ours[::2], seed + 9))
    target = stage(folder, texts, mode="prune", vocab_size=1200)
    assert whole(target, ours[1::2]) > 0.9 and whole(target, neighbours) < 0.2 and whole(target, foreign) < 0.1
    automatic = stage(folder, texts, mode="prune")
    assert whole(automatic, ours[1:600:2]) > 0.97 and len(automatic) < 0.7 * len(stage.source(folder))
    assert pieces_of(automatic, "👍")[-1] == "👍" and "一" not in automatic.names


def test_each_language_and_the_retained_text_keep_their_words_however_little_of_them_there_is(stage):
    folder, (ours, _, foreign) = multilingual(stage, 0)
    much, little = domain(ours, 0, 20_000), domain(foreign, 0, 300)
    named = {"a": Language(much, much[:1]), "b": Language(little, little[:1])}
    for texts in (CorpusSample(much, retain=little), CorpusSample(much + little, languages=named)):
        assert whole(stage(folder, texts, mode="prune"), foreign) > 0.9


@pytest.mark.parametrize("seed", SEEDS)
def test_the_automatic_size_cuts_few_of_unseen_texts_tokens_and_a_small_one_is_warned_of(stage, seed, caplog):
    ours = babble(OURS, words=1500, documents=400, seed=seed)
    folder = stage.write(*families.byte_level([*ours, *babble(FOREIGN, words=1500, documents=400)], 3000))
    source, texts = stage.source(folder), CorpusSample(ours[:30], ours[30:100])

    def cut(target):
        return np.mean(~np.isin(np.array(source.names), target.names)[source.stream(ours[100:])])

    target = stage(folder, texts, mode="prune")
    assert cut(target) < 0.015 and len(target) < 0.7 * len(source) and "cut into pieces" not in caplog.text
    lost = cut(stage(folder, texts, mode="prune", vocab_size=700))
    assert stage.report["expected_cut"]["corpus"] == pytest.approx(lost, rel=0.4)
    assert f"auto would keep {len(target)} tokens" in caplog.text


def test_a_chat_templates_words_stay(stage):
    tokenizer, config = families.byte_level([*families.ENGLISH, *["assistant"] * 50], 400)
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
    folder = stage.write(tokenizer, config | {"chat_template": template})
    assert pieces_of(stage(folder, CorpusSample(families.ENGLISH), mode="prune", vocab_size=300), "assistant") == [
        "assistant"
    ]


@pytest.mark.parametrize(
    ("template", "stays"), [("{% for m in messages %}{{ m.content }}{% endfor %}", True), ("", False)]
)
def test_a_chat_model_keeps_the_token_that_closes_a_tool_call(stage, template, stays):
    tokenizer, config = families.byte_level([*families.ENGLISH, *['a"}]}'] * 50], 400)
    folder = stage.write(tokenizer, config | ({"chat_template": template} if template else {}))
    pruned = stage(folder, CorpusSample(families.ENGLISH), mode="prune", vocab_size=300)
    assert '"}]}' in tokenizer.get_vocab() and (pieces_of(pruned, '"}]}') == ['"}]}']) == stays
