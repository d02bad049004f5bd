"""`extend` and `prune` for the families whose tokens mark their place in a word, and for Unigram."""

import architectures
import families
import pytest
from families import ids_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tokengraft.pipeline.vocab.files import load_vocabulary

KNOWN = families.babble("abcdefghiklmnoprst", seed=3)
TEXTS = families.CorpusSample(*((texts := families.babble("aeinorstä", words=100))[:50], texts[50:]))


def marked(**marks):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **marks))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.decoder = decoders.BPEDecoder() if "end_of_word_suffix" in marks else decoders.WordPiece("##")
    tokenizer.train_from_iterator(
        KNOWN, trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>"], show_progress=False, **marks)
    )
    return tokenizer


SOURCES = {
    "prefix": lambda: marked(continuing_subword_prefix="##"),
    "suffix": lambda: marked(end_of_word_suffix="</w>"),
    "wordpiece": lambda: architectures.tokenizer_for("bert", KNOWN).backend_tokenizer,
    "unigram": lambda: architectures.tokenizer_for("xlm-roberta", KNOWN).backend_tokenizer,
}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return families.Stage(tmp_path_factory)


@pytest.fixture(params=SOURCES)
def folder(request, stage):
    return stage.write(SOURCES[request.param]())


def test_extend_keeps_old_ids_and_saves_tokens(stage, folder):
    source = load_vocabulary(folder)
    target = stage(folder, TEXTS, mode="extend", vocab_size=len(source) + 120)
    assert len(target) == len(source) + 120 and target.names[: len(source)] == source.names
    text = TEXTS.validation[0].rstrip(".")
    assert len(ids_of(target, text)) < 0.8 * len(ids_of(source, text.replace("ä", "a")))
    assert families.round_trip(target, text) == text != families.round_trip(source, text)


def test_prune_keeps_the_cuts_of_its_corpus_and_can_still_write_the_rest(stage, folder):
    source = load_vocabulary(folder)
    few = " ".join(KNOWN[0].split()[:5])
    target = stage(folder, families.CorpusSample([few] * 3, [few]), mode="prune", vocab_size=len(source) - 60)
    assert len(target) == len(source) - 60
    assert families.pieces_of(target, few) == families.pieces_of(source, few)
    assert families.round_trip(target, KNOWN[9]) == families.round_trip(source, KNOWN[9])


def test_a_small_budget_is_not_spent_on_scripts_that_the_corpus_never_uses(stage):
    han, letters = [chr(0x4E00 + i) for i in range(900)], [*"▁abcdefghiklmnoprst.éжя€"]
    words = sorted({f"▁{word}" for text in KNOWN for word in text.rstrip(".").split()})
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), *((name, -5.0) for name in (*han, *letters, *words))], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    folder = stage.write(tokenizer)
    texts = families.CorpusSample([*KNOWN, f"ab {han[700]}"], KNOWN[:2])
    kept = set(stage(folder, texts, mode="prune", vocab_size=300).names)
    assert kept & {*han, "ж"} == {han[700]} and {"é", "€"} < kept
    assert set(han) < set(stage(folder, texts, mode="prune", vocab_size=1000, keep_characters=True).names)
