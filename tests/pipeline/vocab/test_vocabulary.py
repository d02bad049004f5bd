import families
import pytest
import tiny
from families import FAMILIES, Stage
from hypothesis import given
from hypothesis import strategies as st

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.spelling import BYTE_LEVEL


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


def counterpart(source, target, name):
    i = match_shared(source, target)[target.names.index(name)]
    return source.names[i] if i >= 0 else None


@given(st.binary())
def test_byte_level_spelling_is_reversible(raw):
    assert BYTE_LEVEL.to_bytes(BYTE_LEVEL.to_name(raw)) == raw


@pytest.mark.parametrize("family", families.WITH_MERGES)
def test_any_bytes_split_into_tokens_that_spell_them(stage, family):
    vocabulary = stage.source(family)

    @given(st.binary() | st.text("the é歯▁<s>").map(str.encode))
    def holds(raw):
        assert b"".join(vocabulary.tokens[i] for i in vocabulary.split(raw)) == raw

    holds()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_word_splits_as_its_model_would_read_it(stage, family):
    vocabulary = stage.source(family)
    assert vocabulary.split(b" theat") == families.ids_of(vocabulary, "a theat")[-len(vocabulary.split(b" theat")) :]
    assert len(vocabulary.split(b" theat")) < 5


def test_an_uncased_vocabulary_splits_capitals(stage):
    vocabulary = stage.source("wordpiece")
    assert vocabulary.split(b" The") == [vocabulary.index[b" the"]]


def test_parts_of_characters_stay_distinct(stage):
    """Decoded one by one, they would all be the replacement character."""
    bytewise, pieces = stage.source("byte_level"), as_vocabulary(tiny.sentencepiece(("▁", "\ufffd"), ()))
    for byte in (0xE4, 0xE5, *"歯".encode()):
        assert counterpart(pieces, bytewise, BYTE_LEVEL.byte_name(byte)) == f"<0x{byte:02X}>"
    assert counterpart(bytewise, pieces, "\ufffd") is None
    assert [bytewise.tokens[i] for i in families.ids_of(bytewise, "歯")] == [b"\xe6", b"\xad", b"\xaf"]


def test_tokens_match_by_bytes_not_by_spelling(stage):
    """Spellings cannot be compared, since the same one means other bytes in another family."""
    bytewise = load_vocabulary(stage.write(*families.byte_level(["the é the é"] * 5)))
    pieces = as_vocabulary(tiny.sentencepiece())
    for name, expected in (("▁the", "Ġthe"), ("é", "Ã©"), ("<0x0A>", "Ċ")):
        assert counterpart(bytewise, pieces, name) == expected
    for name, expected in (("a", "a"), ("é", "<0xE9>"), ("the", None)):
        assert counterpart(pieces, bytewise, name) == expected


def test_roles_that_the_source_lacks_never_fall_to_id_zero(stage):
    """A source with only an end token has no row to give an unknown token, which must get a new one."""
    source, target = stage.source("byte_level"), stage("byte_level", adopt="unigram")
    shared = match_shared(source, target)
    assert [shared[target.roles[role]] for role in ("eos", "bos", "pad", "unk")] == [source.end] * 3 + [-1]
    origins = stage.report["special_tokens"]
    assert (origins["</s>"], origins["<pad>"], origins["<unk>"]) == (tiny.END, tiny.END, None)


def test_a_damaged_file_is_an_input_error(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": 1}')
    with pytest.raises(InputError, match="is no tokenizer"):
        load_vocabulary(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_marker_reader_is_the_same_tokenizer_but_for_special_tokens(stage, family):
    vocabulary = stage.source(family)
    reader, marker = vocabulary.marker_reader(), vocabulary.names[vocabulary.end]
    assert reader.to_str() == vocabulary.tokenizer.to_str()
    assert reader.encode(marker, add_special_tokens=False).ids == [vocabulary.end]
    assert families.ids_of(vocabulary, marker) != [vocabulary.end]
