import csv
import io
import json
import shutil

import pytest
import running
from running import invoke, invoke_json

NAMES = ["=1+1", "@SUM(A1)", "-2", "a;=1+1"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory, finished_outputs):
    """`first`, a sweep `s` over two methods and one that is refused, and `longer`, scored on other passages."""
    outputs = shutil.copytree(finished_outputs, tmp_path_factory.mktemp("swept") / "outputs", symlinks=True)
    run = ("run", outputs / "runs/first/workflow.yaml", "--outputs", outputs)
    matrix = ("--set", "matrix.init.method=[mean, omp, fitted]")
    assert "report" in invoke_json(*run, "--name", "s", *matrix, status=1)
    invoke_json(*run, "--name", "longer", "--set", "eval.passages=3")
    return outputs


def test_a_sweep_is_ranked_with_only_the_settings_that_differ(swept):
    result = invoke_json("compare", "s", "s-mean", "--outputs", swept)
    assert result["settings"] == ["init.method"] and result["same_text"]
    best, second, refused = result["runs"]
    assert [(run["name"], run["rank"]) for run in result["runs"]] == [("s-fitted", 1), ("s-mean", 2), ("s-omp", None)]
    metrics = json.loads((swept / "runs/s-mean/eval/metrics.json").read_text())
    assert second["scores"]["bits_per_byte"] == metrics["trained"]["bits_per_byte"]
    gap = second["scores"]["bits_per_byte"] - best["scores"]["bits_per_byte"]
    assert second["scores"]["behind_best"] == pytest.approx(gap, abs=2e-4)
    assert (refused["state"], refused["scores"]) == ("failed", {})
    assert ["s-omp has no scores" in note and "donor" in note for note in result["notes"]] == [True]
    header, row, *_ = invoke("compare", "s", "--outputs", swept).stdout.splitlines()
    assert header.split()[:4] == ["run", "state", "init.method", "rank"]
    assert row.split()[:5] == ["s-fitted", "done", "fitted", "1", f"{best['scores']['bits_per_byte']:.3f}"]


def test_scores_on_different_text_are_not_ranked_together(swept):
    result = invoke_json("compare", "first", "longer", "--outputs", swept)
    assert not result["same_text"] and [run["rank"] for run in result["runs"]] == [None, None]
    assert "different text" in invoke("compare", "first", "longer", "--outputs", swept).stdout
    result = invoke_json("compare", "s-mean", "longer", "first", "--outputs", swept)
    places = [(run["name"], run["group"], run["rank"]) for run in result["runs"]]
    assert places == [("first", 1, 1), ("s-mean", 1, 2), ("longer", 2, None)]


def test_equal_scores_share_a_rank(swept):
    result = invoke_json("compare", "first", "s-fitted", "--outputs", swept)
    assert [run["rank"] for run in result["runs"]] == [1, 1] and result["settings"] == []
    assert result["notes"] == ["Too close to the best to tell apart on these passages: s-fitted."]


def test_report_of_several_runs_also_compares_them(swept):
    result = invoke_json("report", "first", "longer", "--outputs", swept)
    assert list(result["runs"]) == ["first", "longer"] and result["report"] == str(swept / "reports/first+longer.html")
    page = (swept / "reports/first+longer.html").read_text()
    assert "no overall ranking" in page and 'href="../runs/longer/report.html"' in page


def test_a_sweep_s_page_is_written_again_only_when_a_cell_changes(swept, tmp_path):
    outputs = shutil.copytree(swept, tmp_path / "outputs", symlinks=True)
    page = outputs / "runs/s/report.html"
    assert "s-fitted</bdi> has the lowest loss" in page.read_text() and not (outputs / "runs/s-omp").exists()
    page.write_text("kept")
    assert "Report: " in invoke("rerun", "s", "--outputs", outputs).stdout and page.read_text() == "kept"
    invoke_json("run", outputs / "runs/longer/workflow.yaml", "--name", "s-mean", "--outputs", outputs)
    invoke("rerun", "s", "--outputs", outputs)  # which gives the cell back its own settings
    assert "s-fitted</bdi> has the lowest loss" in page.read_text()


def test_csv_cells_are_never_formulas_and_numbers_stay_numbers(outputs, workflow, tmp_path):
    for name in NAMES:
        file = running.write_yaml(tmp_path / "w.yaml", workflow | {"language": f" {name}\x1b\u202eї"})
        invoke_json(
            "run", file, f"--name={name}", "--until", "eval" if name == "-2" else "corpus", "--outputs", outputs
        )
    result = invoke("compare", "--outputs", outputs, "--csv", "-", "--", *NAMES)
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["name"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2", "a;'=1+1"]
    assert rows[0]["language"] == r"' =1+1\x1b\u202eї" and float(rows[0]["bits_per_byte"]) > 0
    assert invoke("compare", "--outputs", outputs, "--csv", tmp_path / "t.csv", "--", *NAMES).exit_code == 0
    assert (tmp_path / "t.csv").read_text("utf-8") == "\ufeff" + result.stdout
    assert not {"\x1b", "\u202e"} & set(invoke("compare", "--outputs", outputs, "--", *NAMES).stdout)
    assert "standard output" in invoke_json("compare", "first", "--csv", "-", "--outputs", outputs, status=2)["error"]
