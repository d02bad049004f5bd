import pytest

from tokengraft.pipeline.system.files import replacing


def test_a_file_is_replaced_only_by_a_whole_one(tmp_path):
    path = tmp_path / ("a" * 250)
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("ha")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    with replacing(path) as draft:
        draft.write_text("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]
