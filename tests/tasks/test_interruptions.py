"""Real processes that are killed, starved or raced. Each spends ten seconds on imports alone."""

import os
import resource
import signal
import subprocess

import psutil
import pytest
from running import COMMAND, ONE_THREAD, built, invoke_json, same_weights, spawn, states, wait_for, write_yaml

from tokengraft import tasks
from tokengraft.pipeline.config.workflow import STAGES

# The step of each stage that is caught at work.
_KINDS = dict(zip(STAGES, ("corpus", "tokenizer", "signal", "init", "train", "score"), strict=True))
# Each stage meets one signal, and each signal two stages.
_CASES = list(
    zip(
        STAGES,
        (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM),
        strict=True,
    )
)

pytestmark = pytest.mark.slow


def _stop_inside(process, outputs, kind):
    """Freeze the process while a step of this kind is unpublished."""
    wait_for(lambda: list(outputs.glob(f"work/{kind}-*/out")), process)
    process.send_signal(signal.SIGSTOP)
    return bool(list(outputs.glob(f"work/{kind}-*/out")))


def _assert_tidy(outputs):
    assert not any((outputs / "work").iterdir())
    assert not list(outputs.glob("runs/*/.active"))


@pytest.mark.parametrize(("stage", "number"), _CASES)
def test_a_signal_loses_nothing(workflow, finished_outputs, tmp_path, stage, number):
    """Stages that were done stay done, and `rerun` gives the weights of an undisturbed run."""
    outputs = tmp_path / "outputs"
    process = spawn("run", write_yaml(tmp_path / "flow.yaml", workflow), "--outputs", outputs)
    caught = _stop_inside(process, outputs, _KINDS[stage])
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == (-number if number == signal.SIGKILL else 130) and "Traceback" not in errors
    seen = states(invoke_json("status", "flow", "--outputs", outputs))
    assert "running" not in seen.values()
    if caught and number == signal.SIGKILL:
        assert seen[stage] == "failed"
    assert all(seen[earlier] == "done" for earlier in STAGES[: STAGES.index(stage)])
    assert built(invoke_json("rerun", "flow", "--outputs", outputs)) == [s for s in STAGES if seen[s] != "done"]
    assert same_weights(outputs / "runs/flow/model", finished_outputs / "runs/first/model")
    _assert_tidy(outputs)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_training_resumes_bit_for_bit(workflow, outputs, tmp_path, number):
    workflow["train"] |= {"tokens": 8192, "body": "lora", "body_start": 0.05, "validation_steps": 10}
    periodic = ["--set", "train.checkpoint_steps=10"] if number == signal.SIGKILL else []
    process = spawn("run", write_yaml(tmp_path / "flow.yaml", workflow), *periodic, "--outputs", outputs)
    wait_for(lambda: any("step 20" in log.read_text() for log in outputs.glob("work/train-*/build.log")), process)
    process.send_signal(signal.SIGSTOP)
    assert invoke_json("status", "flow", "--outputs", outputs)["stages"]["train"]["state"] == "running"
    assert invoke_json("gc", "--outputs", outputs)["removed"] == []
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    process.communicate(timeout=120)
    saved = invoke_json("status", "flow", "--outputs", outputs)["stages"]["train"]["checkpoint_step"]
    assert saved >= (20 if number == signal.SIGTERM else 10)
    assert invoke_json("rerun", "flow", "--outputs", outputs)["stages"]["train"]["resumed_from_step"] == saved
    tasks.run(workflow, name="undisturbed", outputs=outputs, until="train", force="train")
    assert same_weights(outputs / "runs/flow/model", outputs / "runs/undisturbed/model")


def test_two_runs_at_once_build_each_shared_step_once(workflow, tmp_path):
    outputs, path = tmp_path / "outputs", write_yaml(tmp_path / "flow.yaml", workflow)
    processes = [spawn("run", path, "--name", name, "--outputs", outputs) for name in "ab"]
    assert [(process.communicate()[1], process.returncode)[1] for process in processes] == [0, 0]
    assert (outputs / "runs/a/model").resolve() == (outputs / "runs/b/model").resolve()
    assert all(log.read_text().count(" began") == 1 for log in outputs.glob("store/*/build.log"))
    _assert_tidy(outputs)


def test_a_full_disk_is_named_and_earlier_artifacts_stay(workflow, outputs, tmp_path):
    def limit_file_sizes():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    arguments = ("--set", "init.method=retok", "--outputs", outputs)
    process = spawn("run", write_yaml(tmp_path / "flow.yaml", workflow), *arguments, preexec_fn=limit_file_sizes)
    _, errors = process.communicate()
    assert process.returncode == 1 and "disk is full" in errors and "Traceback" not in errors
    assert invoke_json("status", "first", "--verify", "--outputs", outputs)["state"] == "done"
    assert built(invoke_json("rerun", "flow", "--outputs", outputs)) == ["init", "train", "eval"]


def test_read_only_outputs_serve_what_is_cached_and_name_the_cause_otherwise(workflow, outputs, tmp_path):
    path = write_yaml(tmp_path / "flow.yaml", workflow)
    invoke_json("run", path, "--outputs", outputs)
    subprocess.run(["chmod", "-R", "a-w", outputs], check=True)
    # Root ignores permissions unless it gives up that power.
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []

    def run(*arguments):
        command = [*unprivileged, *COMMAND, *arguments, "--outputs", outputs]
        return subprocess.run(command, capture_output=True, text=True, env=ONE_THREAD)

    try:
        assert run("status", "flow").returncode == run("run", path).returncode == 0
        refused = run("run", path, "--set", "seed=1", "--until", "corpus")
        assert refused.returncode == 2 and "read-only" in refused.stderr and "Traceback" not in refused.stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", outputs], check=True)


def test_running_out_of_memory_is_named(workflow, outputs, tmp_path):
    workflow["train"] |= {"tokens": 1 << 20, "sequence_length": 1024, "batch_size": 1024}
    process = spawn("run", write_yaml(tmp_path / "flow.yaml", workflow), "--outputs", outputs)
    wait_for(lambda: list(outputs.glob("work/train-*/out")), process)
    room = psutil.Process(process.pid).memory_info().vms + (1 << 29)
    resource.prlimit(process.pid, resource.RLIMIT_AS, (room, room))
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 1 and "out of memory" in errors and "Traceback" not in errors
    assert states(invoke_json("status", "flow", "--outputs", outputs))["init"] == "done"
