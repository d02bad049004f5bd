import json
import subprocess
import sys

import families
import pytest
from families import CYRILLIC, ENGLISH, Stage, babble, byte_level, ids_of, pieces_of, round_trip
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample, Language
from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.grow import FEWEST_EXAMPLES, choose_size
from tokengraft.pipeline.tokenizer.modes import check_tokenizers
from tokengraft.pipeline.vocab.files import read_vocabulary
from tokengraft.pipeline.vocab.shared import match_shared

HINDI = CorpusSample(families.held_by(3, "नमस्ते தமிழ் " * 30), ["नमस्ते தமிழ்"])
CODE = CorpusSample(
    families.held_by(40, "def f(x):\n    if x is not None:\n        return x + 12345\n    return 2024 of the\n")
)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


def test_no_id_of_the_source_survives(stage):
    """Not even in a nested post-processor or the padding block, which hold literal ids."""
    assert stage.source("llama3").roles["bos"] > 300
    target = stage("llama3", vocab_size=280)
    loaded = PreTrainedTokenizerFast.from_pretrained(stage.out)
    assert loaded("a").input_ids[0] == loaded.bos_token_id == target.roles["bos"]
    batch = loaded(["a", "a b c d"], ["b", "c"], padding=True).input_ids
    assert loaded.pad_token_id in batch[0]
    assert max(map(max, batch)) < 280


@pytest.mark.parametrize("source", ["sentencepiece", "byte_level"])
def test_characters_that_training_never_saw_survive(stage, source):
    """Every byte has a token, so no character becomes <unk> or is dropped."""
    target = stage(source, CorpusSample(["the cat sat"]), vocab_size=270)
    assert target.missing_bytes == []
    assert round_trip(target, "the 🦙 cat\n") == "the 🦙 cat\n"


def test_a_lossy_adopted_tokenizer_is_flagged(stage, caplog):
    """Dropped text would flatter the score."""
    stage(
        "byte_level",
        CorpusSample(validation=["the cat", "the 🦙"]),
        adopt=stage.write(*families.byte_level(lacking="ð")),
    )
    assert stage.report["target"]["lossy_documents"] == 1
    assert "🦙" in caplog.text


@pytest.mark.parametrize("mode", ["replace", "extend"])
def test_a_source_that_never_cuts_text_gives_no_sentence_long_tokens(stage, mode):
    """Text is cut into words first, or BPE would take a whole document for one."""
    target = stage(
        "sentencepiece", CorpusSample(families.held_by(20, "the cat sat on the mat")), mode=mode, vocab_size=1000
    )
    assert " mat" in pieces_of(target, "the mat")
    assert not any(b" " in token.strip() for token in target.index)


def test_text_over_the_budget_is_sampled_and_the_report_says_so(stage, caplog):
    """Memory must not grow with the corpus, even if that is one document."""
    stage("byte_level", vocab_size=300)
    assert not stage.report["sampled"]
    for train in (CYRILLIC, [" ".join(CYRILLIC)]):
        stage("byte_level", CorpusSample(train, CYRILLIC[:1]), vocab_size=300, sample_mb=0.01)
        assert stage.report["sampled"]
        assert 9990 < stage.report["training_bytes"] <= 10_000
    assert "sample of 0.01 MB" in caplog.text


@pytest.mark.parametrize("algorithm", ["bpe", "unigram", "wordpiece"])
def test_the_size_is_delivered_or_reported(stage, algorithm, caplog):
    """A large alphabet stays within the size, and a corpus too small to fill it gets a warning."""
    han = " ".join(map(chr, range(0x4E00, 0x4E00 + 600)))
    assert len(stage("byte_level", CorpusSample([han]), vocab_size=300, algorithm=algorithm)) <= 300
    short = stage("byte_level", CorpusSample(["The cat sat. A dog ran."]), vocab_size=5000, algorithm=algorithm)
    assert f"allows {len(short)} tokens, not the 5000" in caplog.text
    assert stage.report["target"]["vocab_size"] == len(short)


@pytest.mark.parametrize("source", families.FAMILIES)
def test_words_with_combining_marks_can_be_one_token(stage, source):
    """A pattern that matched only letters would cut Indic words at each vowel sign."""
    assert pieces_of(stage(source, HINDI, vocab_size=400), " नमस्ते தமிழ்") == [" नमस्ते", " தமிழ்"]


@pytest.mark.parametrize("mode", ["replace", "extend"])
def test_the_sources_cut_at_marks_is_reported_and_the_offered_mend_works(stage, mode, caplog):
    assert len(ids_of(stage("byte_level", HINDI, mode=mode, vocab_size=400, pretokenizer="source"), " नमस्ते")) > 1
    assert "set tokenizer.pretokenizer to marks" in caplog.text
    caplog.clear()
    assert len(ids_of(stage("byte_level", HINDI, mode=mode, vocab_size=400, pretokenizer="marks"), " नमस्ते")) == 1
    assert "combining marks" not in caplog.text


def test_qwen2_keeps_its_pretokenizer_and_hears_the_cost(stage, caplog):
    folder = stage.write(*families.llama3(), {"model_type": "qwen2"})
    target = stage(folder, HINDI, vocab_size=400)
    assert target.definition["pre_tokenizer"] == stage.source(folder).definition["pre_tokenizer"]
    assert f"kept: {stage.report['target']['bytes_per_token']:.2f} bytes per token, where" in caplog.text


def test_chat_markers_stay_whole_and_keep_their_rows(stage):
    """Even those that are not flagged special, which the template would otherwise spell in pieces."""
    source, target = stage.source("llama3"), stage("llama3", vocab_size=400)
    loaded = PreTrainedTokenizerFast.from_pretrained(stage.out)
    chat = loaded.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert chat == "<think>a<|im_end|>"
    ids = loaded(chat, add_special_tokens=False).input_ids
    assert [source.names[i] for i in match_shared(source, target)[ids]] == ["<think>", "a", "<|im_end|>"]


def test_markers_that_an_adopted_tokenizer_lacks_are_listed(stage, caplog):
    assert "chat_template" not in stage("llama3", adopt="sentencepiece").options
    assert stage.report["unmapped_markers"] == ["<|im_end|>", "<|pad|>", "<think>"]
    assert "<|im_end|>, <think>" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"supertokens": True}, {"algorithm": "unigram"}, {"mode": "extend"}], ids=str)
def test_digits_are_grouped_as_in_the_source(stage, settings, caplog):
    """Arithmetic suffers when numbers are cut in a new way."""
    single = stage("sentencepiece" if "supertokens" not in settings else "unigram", CODE, vocab_size=600, **settings)
    assert [piece for piece in pieces_of(single, "12345") if piece.strip()] == list("12345")
    assert pieces_of(stage("llama3", CODE, vocab_size=600, **settings), "12345") == ["123", "45"]
    assert "digits" not in caplog.text


def test_adopting_other_digit_groups_warns(stage, caplog):
    tokenizer, config = families.byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    stage(stage.write(tokenizer, config), adopt="llama3")
    assert "group digits differently" in caplog.text


@pytest.mark.parametrize("method", ["superbpe", "chunks"])
@pytest.mark.parametrize("mode", ["replace", "extend"])
def test_supertokens_span_words_but_not_digits_or_indentation(stage, mode, method):
    plain = stage("llama3", CODE, mode=mode, vocab_size=420)
    target = stage("llama3", CODE, mode=mode, vocab_size=420, supertokens=method)
    pieces = pieces_of(target, CODE.train[0])
    assert len(pieces) < len(ids_of(plain, CODE.train[0]))
    assert any(" " in piece.strip() for piece in pieces)
    assert all(piece.isdigit() for piece in pieces if any(map(str.isdigit, piece)))
    assert all(piece.isspace() for piece in pieces if "  " in piece)


def test_chunks_follow_the_seed(stage):
    first, second = (stage("byte_level", vocab_size=500, supertokens="chunks", workflow={"seed": s}) for s in (0, 1))
    assert first.names != second.names


def test_retained_text_gets_tokens_but_its_accidents_do_not(stage):
    retain = [ENGLISH[0] + " zqxjk zqxjk"]
    without = stage("byte_level", vocab_size=500)
    target = stage("byte_level", CorpusSample(CYRILLIC * 5, retain=retain), vocab_size=500)
    assert len(ids_of(target, ENGLISH[1])) < 0.7 * len(ids_of(without, ENGLISH[1]))
    assert not any(b"qx" in token for token in target.tokens)


def test_parity_helps_the_language_with_less_text(stage):
    greek = babble("αβγδεζηθικλμνξοπρσ", seed=1)
    languages = {"large": Language(CYRILLIC[:50] * 8, CYRILLIC[50:]), "small": Language(greek[:50], greek[50:])}
    texts = CorpusSample([*languages["large"].train, *greek[:50]], [*CYRILLIC[50:], *greek[50:]], languages=languages)
    gaps = []
    for parity in (False, True):
        stage("byte_level", texts, vocab_size=500, parity=parity)
        large, small = (own["target"]["bytes_per_token"] for own in stage.report["languages"].values())
        gaps.append(max(large / small, small / large))
    assert gaps[1] < 1.3 < 1.6 < gaps[0]


@pytest.mark.parametrize("settings", [{}, {"mode": "extend"}, {"mode": "prune"}, {"algorithm": "wordpiece"}], ids=str)
def test_the_automatic_size_is_a_measured_point_of_the_kept_curve(stage, settings):
    target = stage("byte_level", **settings)
    curve = json.loads((stage.out / "curve.json").read_text())
    point = next(point for point in curve["points"] if point["vocab_size"] == len(target) == curve["chosen"])
    assert point["bytes_per_token"] == pytest.approx(stage.report["target"]["bytes_per_token"], rel=0.02)
    assert point["examples"] is None or point["examples"] >= FEWEST_EXAMPLES


def test_more_text_earns_a_larger_vocabulary(stage):
    assert len(stage("byte_level", CorpusSample(CYRILLIC * 8, CYRILLIC))) > len(stage("byte_level")) + 100


def test_a_corpus_too_small_for_any_token_is_reported(stage, caplog):
    assert len(stage("byte_level", CorpusSample(["кіт"]), mode="extend")) == len(stage.source("byte_level"))
    assert "too few examples" in caplog.text


def test_costly_rows_and_scarce_examples_each_lower_the_size():
    sizes, tokens = [1000, 2000, 4000], [100, 80, 70]
    assert choose_size(sizes, tokens, [None, 99, 99], 400, ModelCost(1e6, 1))["chosen"] == 4000
    assert choose_size(sizes, tokens, [None, 99, 99], 400, ModelCost(1e4, 1))["chosen"] == 2000
    assert choose_size(sizes, tokens, [None, 99, 5], 400, ModelCost(1e6, 1))["chosen"] == 2000


def test_gguf_gets_a_pretokenizer_that_llama_cpp_has(stage):
    for source, texts, name in (
        ("byte_level", CODE, "gpt-2"),
        ("byte_level", HINDI, "qwen35"),
        ("unigram", CODE, "qwen2"),
    ):
        stage(source, texts, vocab_size=300, workflow={"export": ["gguf"]})
        assert stage.report["llama_cpp_pretokenizer"] == name


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("llama3", {"vocab_size": 200}, "set it to 261 or more"),
        ("llama3", {"vocab_size": "big"}, "positive whole number or auto"),
        ("llama3", {"mode": "extend", "vocab_size": 300}, "counts the source's 335 tokens"),
        ("llama3", {"mode": "prune", "vocab_size": 100}, "set it to 261 or more"),
        ("llama3", {"mode": "prune", "vocab_size": 9000}, "only 335 tokens"),
        ("llama3", {"words": ["a"]}, "does nothing in mode replace"),
        ("llama3", {"supertokens": True}, "no pre-tokenizer for supertokens"),
        ("llama3", {"algorithm": "unigram"}, "no pre-tokenizer for a new unigram"),
        ("llama3", {"mode": "extend", "pretokenizer": "marks"}, "set it to auto or qwen35"),
        ("sentencepiece", {"mode": "extend", "supertokens": True}, "SentencePiece BPE"),
        ("wordpiece", {"pretokenizer": "source"}, "not WordPiece"),
    ],
    ids=str,
)
def test_impossible_plans_are_refused(stage, source, settings, message):
    with pytest.raises(InputError, match=message):
        workflow = build_workflow(
            {"model": "tiny", "tokenizer": {"mode": "replace"} | settings, "export": ["gguf"]}, {}
        )
        check_tokenizers(read_vocabulary(stage.folders[source]), None, workflow.tokenizer, "gguf" in workflow.export)


def test_planning_imports_no_heavy_library():
    code = "import sys, tokengraft.pipeline.tokenizer.modes\n"
    code += "sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_chat_model_keeps_its_templates_words_and_its_commonest_tokens(stage):
    tokenizer, config = byte_level(["assistant assistant assistant", *ENGLISH], 400)
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
    texts = CorpusSample(CYRILLIC[:50], CYRILLIC[50:], retain=["the cat"])
    base = stage(stage.write(tokenizer, config), texts, vocab_size=400)
    chat = stage(stage.write(tokenizer, config | {"chat_template": template}), texts, vocab_size=400)
    assert len(chat) == len(base) == 400
    assert len(ids_of(chat, "assistant")) == 1 < len(ids_of(base, "assistant"))
