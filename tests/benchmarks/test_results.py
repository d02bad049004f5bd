"""The results file, and the manual's tables that are made from it."""

import pytest
import results
from plot import draw_budget

HEADER = ["Run", "Score", "Tokens"]


def record(*rows, header=HEADER, hardware="a CPU", among=()):
    results.record("scores", header, rows, command="measure", hardware=hardware, among=among)
    return [row["cells"] for row in results.load()["scores"]["rows"]]


def test_the_manuals_tables_are_the_stored_results():
    pages = {page.name: page.read_text("utf-8") for page in results.PAGES}
    stale = [name for name, text in pages.items() if results.with_tables(text) != text]
    assert not stale, "run `python benchmarks/results.py`"


def test_a_table_measured_again_replaces_its_entry(no_results):
    record(["a", 1.0, 1], ["b", 2.0, 2])
    assert record(["b", 0.12345, 16384]) == [["b", "0.123", "16,384"]]


def test_rows_measured_one_at_a_time_keep_the_others_until_the_header_changes(no_results):
    record(["c", "old", 1], ["b", "old", 1], ["gone", "old", 1])
    record(["c", "new", 1], among="abc")
    assert record(["a", "new", 1], among="abc") == [["a", "new", "1"], ["b", "old", "1"], ["c", "new", "1"]]
    assert record(["b", "new"], header=HEADER[:2], among="abc") == [["b", "new"]]


def test_a_page_gets_the_rows_and_columns_that_it_picks_with_their_hardware(no_results, monkeypatch):
    monkeypatch.setattr(results, "COMMIT", "abc")
    record(["a", 1.0, 1], ["b", 2.0, 2])
    record(["c", 3.0, 3], hardware="a GPU", among="abc")
    opening = "Before\n<!-- table: scores; rows: c | a; columns: Tokens -->\n"
    assert results.with_tables(f"{opening}| stale |\n<!-- end -->\nAfter\n") == (
        f"{opening}\n| Run | Tokens |\n| --- | --- |\n| c | 3 |\n| a | 1 |\n\n"
        "<sub>`measure` at abc, on a GPU (c); a CPU (a).</sub>\n\n<!-- end -->\nAfter\n"
    )


@pytest.mark.parametrize("place", ["other", "scores; rows: b", "scores; columns: Speed"])
def test_a_page_cannot_show_what_was_not_measured(no_results, place):
    record(["a", 1.0, 1])
    with pytest.raises(SystemExit, match="lacks"):
        results.with_tables(f"<!-- table: {place} -->\n<!-- end -->")


def test_the_plot_shows_whichever_points_were_measured(tmp_path):
    rows = [
        ["SmolLM2, tokengraft, 65,536 tokens", "1.500", "1,200", ""],
        ["SmolLM2, tokengraft, 16,384 tokens", "1.600", "300", ""],
        ["SmolLM2, mean initialization, 16,384 tokens", "2.100", "120", "0.0003"],
        ["SmolLM2, source, 16,384 tokens", "1.570", "280", "0.0003"],
        ["Granite, source, 0 tokens", "1.240", "0", ""],
    ]
    by_tokens, by_time, lone, _ = draw_budget(rows, tmp_path / "budget.png").axes
    assert by_tokens.lines[0].get_xydata().tolist() == [[16384, 1.6], [65536, 1.5]]
    assert [list(line.get_xdata()) for line in by_time.lines[:2]] == [[5, 20], [2]]
    assert [line.get_label() for line in lone.lines] == ["source"] and (tmp_path / "budget.png").exists()
