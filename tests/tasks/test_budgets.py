"""A budget that the run chooses, by default or from `train.minutes`."""

import json
import subprocess
import sys

import pytest
from running import built, invoke, invoke_json, write_yaml

from tokengraft import tasks
from tokengraft.pipeline.system.errors import InputError

pytestmark = pytest.mark.usefixtures("without_pages")

SPEED = "tokengraft.pipeline.resources.estimate.multiply_adds_per_second"


@pytest.fixture
def unset(workflow):
    return workflow | {"train": {"sequence_length": 32}, "init": {"method": "retok"}}


def test_an_unset_budget_is_said_stored_and_shared_with_a_run_that_names_it(unset, tmp_path, monkeypatch):
    monkeypatch.setattr("tokengraft.pipeline.resources.budget.FEWEST_TOKENS", 128)
    monkeypatch.setattr("tokengraft.pipeline.resources.budget._TOKENS_PER_NEW_TOKEN", 2)
    monkeypatch.setattr("tokengraft.pipeline.resources.budget._TOKENS_FOR_THE_BACKBONE", 0)
    path, flags = write_yaml(tmp_path / "w.yaml", unset), ("--outputs", tmp_path / "o")
    assert "Budget: sized to the model" in invoke("run", path, "--dry-run", *flags).stderr
    result = invoke("run", path, *flags)
    assert "Budget: 512 tokens of training, because that is enough for 340 new tokens." in result.stderr
    assert "More training " in result.stdout
    assert not built(invoke_json("run", path, "--name", "named", "--set", "train.tokens=512", *flags))

    # This process has the usual constants, as a later release would have others.
    script = "import sys; from tokengraft.cli.main import app; app(sys.argv[1:], standalone_mode=False);"
    script += "assert not {'torch', 'transformers'} & set(sys.modules)"
    words = ["rerun", "w", "--until", "train", "--json", *map(str, flags)]
    again = json.loads(subprocess.run([sys.executable, "-c", script, *words], capture_output=True, check=True).stdout)
    assert not built(again) and again["stages"]["train"]["tokens"] == 512


def test_minutes_are_turned_into_tokens_once(unset, tmp_path, monkeypatch):
    def run(minutes, speed, until="train", **more):
        monkeypatch.setattr(SPEED, lambda runtime: speed)
        settings = {"train.minutes": minutes} | more
        return tasks.run(unset, settings=settings, name="m", outputs=tmp_path / "o", until=until)

    tokens = run(0.01, 3e8)["stages"]["train"]["tokens"]
    assert 100 < tokens < 5000
    for again in (run(0.01, 1e12), invoke_json("rerun", "m", "--until", "train", "--outputs", tmp_path / "o")):
        assert not built(again) and again["stages"]["train"]["tokens"] == tokens
    assert run(0.01, 1e12, "init", **{"train.processes": 2})["stages"]["train"]["tokens"] == tokens
    assert run(0.04, 3e8, "init")["stages"]["train"]["tokens"] == pytest.approx(4 * tokens, rel=0.3)


def test_tokens_and_minutes_together_are_refused(workflow, tmp_path):
    with pytest.raises(InputError, match=r"train\.tokens and train\.minutes are both set"):
        tasks.run(workflow, settings={"train.minutes": 20}, outputs=tmp_path)
