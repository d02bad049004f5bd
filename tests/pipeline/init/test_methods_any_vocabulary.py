"""What holds for every published method, whatever the two tokenizers are."""

import numpy as np
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from tokengraft.pipeline.align.neighbours import embed_texts
from tokengraft.pipeline.align.signal import TokenizerPair, compute_signal
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.config.catalog import METHODS, SIGNALS, signals_of
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.system.runtime import Runtime

PUBLISHED = [method for method in METHODS if method not in ("fitted", "hypernetwork")]
QUICK = {"align.cooccurrence.dimensions": 8, "align.cooccurrence.epochs": 1, "align.translations.min_count": 2}


def wordpiece():
    letters = sorted(set("".join(word for slot in (*tiny.ENGLISH, *tiny.UKRAINIAN) for word in slot)) - {" "})
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", "the", "кіт", "##er", *letters, *(f"##{x}" for x in letters)]
    tokenizer = Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    tokenizer = wordpiece()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertModel(BertConfig(vocab_size=len(tokenizer), **sizes))
    return tiny.save(tmp_path_factory.mktemp("encoder"), tokenizer, model)


@pytest.fixture(scope="module")
def pairs(source_tokenizer, target_tokenizer, english):
    smaller = tiny.byte_level(english, 320)
    return {
        "replace": (source_tokenizer, target_tokenizer),
        "extend": (smaller, source_tokenizer),
        "prune": (source_tokenizer, smaller),
        "from sentencepiece": (tiny.sentencepiece(), target_tokenizer),
        "to sentencepiece": (source_tokenizer, tiny.sentencepiece()),
        "from wordpiece": (wordpiece(), target_tokenizer),
        "to wordpiece": (source_tokenizer, wordpiece()),
        "one shared token": (source_tokenizer, tiny.listed("a", " кіт", " бачить", "ли")),
    }


@pytest.fixture(scope="module")
def texts(english, ukrainian):
    parallel = list(zip(english, ukrainian, strict=True))[:4]
    return {"train": [*ukrainian[:15], *english[:15]], "validation": ukrainian[15:17], "parallel": parallel}


def random_rows(count, width):
    return Embeddings(torch.randn(count, width), torch.randn(count, width), torch.randn(count))


@pytest.mark.parametrize(
    "pair",
    [
        "replace",
        "extend",
        "prune",
        "from sentencepiece",
        "to sentencepiece",
        "from wordpiece",
        "to wordpiece",
        "one shared token",
    ],
)
def test_every_method_copies_shared_rows_and_never_borrows_untrained_ones(pair, pairs, texts, encoder):
    """Rows that were never trained are near zero, and would drag down any row made from them."""
    source, target = pairs[pair]
    torch.manual_seed(0)
    stored = random_rows(len(source), 8)
    untrained = np.arange(6, len(source), 5)
    stored.input[untrained] = 0
    graft = tiny.graft(source, target, stored, QUICK, donor=random_rows(len(target), 6), **texts)
    graft.encoder = encoder
    assert graft.new.any() == (pair != "prune")
    for method in PUBLISHED:
        for signal in signals_of(method):
            graft.links |= compute_signal(signal, graft).links
        result = initialize(method, graft)
        copied = graft.copied & (graft.target.special | (method != "transtokenizer"))
        for part, original in zip(result.rows.tensors(), stored.tensors(), strict=True):
            assert len(part) == len(target)
            assert torch.equal(part[copied], original[graft.shared[copied]]), method
        for weights in result.weights.values():
            assert not np.isin(weights.sources[~copied[weights.targets]], untrained).any(), method


@pytest.mark.parametrize("name", SIGNALS)
def test_a_signal_depends_only_on_what_its_entry_declares(name, pairs, texts, encoder):
    """Anything else that it read would be missing from its cache key."""
    entry = SIGNALS[name]
    others = {"seed": 7, "align.neighbours": 5, "align.sample_mb": 1e-3, "align.translations.min_count": 1}
    others |= {"align.cooccurrence.epochs": 2, "align.cooccurrence.assignment": "one_to_one"}
    undeclared = {key: value for key, value in others.items() if not key.startswith(entry.settings)}
    full = tiny.pairing(*pairs["replace"], QUICK, **texts)
    full.encoder = encoder
    declared = {key: part for key, part in texts.items() if entry.reads("parallel" if key == "parallel" else "corpus")}
    settings = tiny.pairing(*pairs["replace"], QUICK | undeclared).settings
    bare = TokenizerPair(
        full.source, full.target, settings, CorpusSample(**declared), encoder if entry.reads("encoder") else None
    )
    first, second = compute_signal(name, full), compute_signal(name, bare)
    assert first.report == second.report
    for key, links in first.links.items():
        assert np.array_equal(links.sources, second.links[key].sources)
        assert np.array_equal(links.values, second.links[key].values)


def test_neighbours_are_the_nearest_by_the_encoders_masked_mean(encoder):
    source, target = ["a", "the", " the", "at", "tea", "sea"], ["a", "thea", "кіт"]
    batch = wordpiece()([*source, *target], padding=True, return_tensors="pt")
    with torch.no_grad():
        states = BertModel.from_pretrained(encoder)(**batch).last_hidden_state
    vectors = torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1), dim=1)
    embedded = embed_texts(encoder, [None, *source], Runtime.choose("cpu", "fp32"))
    assert not embedded[0].any()
    np.testing.assert_allclose(embedded[1:], vectors[:6], atol=1e-3)

    pairing = tiny.pairing(tiny.listed(*source), tiny.listed(*target))
    pairing.encoder = encoder
    cosines = vectors[6:] @ vectors[:6].T
    for cached in (None, lambda: embedded):
        pairing.source_vectors = cached
        links = compute_signal("neighbours", pairing).links
        assert links["neighbours"].counts.tolist() == [0, 0, 3, 3]
        sources, values = links["neighbours"].row(3)
        np.testing.assert_allclose(values, cosines[2].topk(3).values, atol=2e-3)
        np.testing.assert_allclose(values, cosines[2, sources - 1], atol=2e-3)
        np.testing.assert_allclose(links["piece_similarity"].row(2)[1], cosines[1, [1, 0]], atol=2e-3)
