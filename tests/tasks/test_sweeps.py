"""A matrix as one graph: here, in several workers, and through a central scheduler."""

import json
import multiprocessing
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from running import built, invoke_json, same_weights, spawn, states, wait_for, write_jsonl, write_yaml

from tokengraft.pipeline import InputError
from tokengraft.tasks.plan.request import read_request

pytestmark = pytest.mark.usefixtures("without_pages")


@pytest.fixture
def sweep(workflow, tmp_path):
    return write_yaml(tmp_path / "sweep.yaml", workflow | {"matrix": {"init.method": ["random", "retok", "mean"]}})


def test_a_matrix_is_the_product_of_its_lists(workflow):
    matrix = {"init": {"method": ["retok", "mean"]}, "tokenizer.vocab_size": [300, "1k"]}
    cells = read_request(workflow | {"matrix": matrix}, {}, "s").cells
    assert list(cells) == ["s-retok-300", "s-retok-1k", "s-mean-300", "s-mean-1k"]
    assert cells["s-mean-1k"].tokenizer.size == 1000
    assert list(read_request(workflow | {"matrix": matrix}, {"init.method": "mean"}, "s").cells) == ["s-300", "s-1k"]
    for wrong, message in (({"init.metod": ["a"]}, "did you mean"), ({"seed": []}, "no values"), ([1], "should map")):
        with pytest.raises(InputError, match=message):
            read_request(workflow | {"matrix": wrong}, {}, "s")


def test_shared_stages_are_built_once(sweep, tmp_path):
    runs = invoke_json("run", sweep, "--until", "init", "--outputs", tmp_path / "o")["runs"]
    assert sorted(stage for run in runs.values() for stage in built(run)) == sorted(
        ["corpus", "tokenizer", "align", *["init"] * 3]
    )
    assert len(list((tmp_path / "o").glob("store/tokenizer-*"))) == 1


def test_failed_cells_stop_no_others_and_are_all_that_rerun_redoes(workflow, outputs, tmp_path, ukrainian):
    write_jsonl(tmp_path / "blank.jsonl", [" "])
    workflow["corpus"]["train"] = "{language}.jsonl"
    path = write_yaml(tmp_path / "s.yaml", workflow | {"matrix": {"language": ["absent", "blank", "uk"]}})
    runs = invoke_json("run", path, "--until=corpus", "--outputs", outputs, status=1)["runs"]
    assert [run["state"] for run in runs.values()] == ["failed", "failed", "done"]
    assert invoke_json("status", "s", "--outputs", outputs)["state"] == "failed"
    write_jsonl(tmp_path / "absent.jsonl", ukrainian)
    write_jsonl(tmp_path / "blank.jsonl", ukrainian[:30])
    runs = invoke_json("rerun", "s", "--until=corpus", "--outputs", outputs)["runs"]
    assert [len(built(run)) for run in runs.values()] == [0, 1, 0]


@pytest.mark.slow
def test_workers_give_the_same_weights_as_one_process(sweep, outputs):
    """This process has used torch, so a worker that was only a fork of it would hang."""
    runs = invoke_json("run", sweep, "--workers", "2", "--until", "train", "--outputs", outputs)["runs"]
    assert built(runs["sweep-retok"]) == built(runs["sweep-mean"]) == ["init", "train"]
    alone = ("--set", "init.method=retok", "--name", "alone", "--force", "train", "--until", "train")
    invoke_json("run", sweep, *alone, "--outputs", outputs)
    assert same_weights(outputs / "runs/alone/model", outputs / "runs/sweep-retok/model")


@pytest.fixture
def spawning():
    """As on macOS."""
    earlier = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(earlier, force=True)


def test_workers_need_no_fork_and_pass_on_a_steps_own_error(workflow, tmp_path, spawning):
    write_jsonl(tmp_path / "blank.jsonl", [" "])
    workflow["corpus"]["train"] = "{language}.jsonl"
    path = write_yaml(tmp_path / "s.yaml", workflow | {"matrix": {"language": ["blank", "uk"]}})
    runs = invoke_json("run", path, "--workers=2", "--until=corpus", "--outputs", tmp_path / "o", status=1)["runs"]
    assert built(runs["s-uk"]) == ["corpus"] and runs["s-blank"]["stages"]["corpus"]["bad_input"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_worker_outlives_its_command(sweep, outputs, number):
    process = spawn("run", sweep, "--workers", "2", "--outputs", outputs)
    wait_for(lambda: list(outputs.glob("work/init-*/out")), process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[1] or number == signal.SIGKILL
    assert children and not [child for child in psutil.wait_procs(children, 10)[1] if child.status() != "zombie"]


@pytest.fixture
def luigid(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "luigi.cfg").write_text("[scheduler]\nworker_disconnect_delay=5\n")
    command = [Path(sys.executable).with_name("luigid"), "--address", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*command, "--state-path", tmp_path / "state"], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as server:

        def answers():
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        wait_for(answers, server)
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.mark.slow
def test_a_central_scheduler_finishes_a_sweep_when_one_machine_dies(sweep, tmp_path, luigid):
    outputs = tmp_path / "outputs"
    machines = [spawn("run", sweep, "--scheduler", luigid, "--outputs", outputs) for _ in range(2)]

    def one_at_work():
        for machine in machines:
            with suppress(psutil.Error):
                if any("/work/init-" in file.path for file in psutil.Process(machine.pid).open_files()):
                    return machine

    victim = wait_for(one_at_work, machines[0])
    victim.kill()
    victim.communicate()
    survivor = next(machine for machine in machines if machine is not victim)
    _, errors = survivor.communicate(timeout=240)
    assert survivor.returncode == 0, errors
    runs = invoke_json("status", "sweep", "--outputs", outputs)["runs"]
    assert {state for run in runs.values() for state in states(run).values()} == {"done"}
    with urllib.request.urlopen(f"{luigid}/api/task_list?data=%7B%22status%22:%22DONE%22%7D") as page:
        assert sum(task["params"]["kind"] == "train" for task in json.load(page)["response"].values()) == 3


def test_a_refused_cell_does_not_pass_for_its_earlier_run(workflow, outputs, tmp_path, corpus_file):
    path = write_yaml(tmp_path / "s.yaml", workflow | {"matrix": {"language": ["uk", "de"]}})
    invoke_json("run", path, "--outputs", outputs)
    invoke_json("run", path, "--corpus", tmp_path / "{language}.jsonl", "--outputs", outputs, status=1)
    assert invoke_json("status", "s", "--outputs", outputs)["runs"]["s-de"]["state"] == "failed"
