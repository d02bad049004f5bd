"""Running the pipeline in tests: in this process, and as a command."""

import json
import os
import subprocess
import sys
import time

import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

from tokengraft.cli.main import app

COMMAND = [sys.executable, "-m", "tokengraft.cli"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_yaml(path, content):
    path.write_text(yaml.safe_dump(content))
    return path


def tiny_workflow(model, corpus):
    return {
        "model": str(model),
        "language": "uk",
        "corpus": {"train": str(corpus), "generated_tokens": 1024},
        "tokenizer": {"mode": "replace", "vocab_size": 340},
        "train": {"tokens": 1024, "sequence_length": 32},
        "eval": {"passages": 2, "samples": 1, "prompts": 0},
        "device": "cpu",
    }


def invoke(*arguments):
    """The command, in this process."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def invoke_json(*arguments, status=0):
    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def spawn(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=ONE_THREAD, **options
    )


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


def states(result):
    return {stage: state["state"] for stage, state in result["stages"].items()}


def built(result):
    return [stage for stage, state in result["stages"].items() if state["state"] == "done" and not state["cached"]]


def weights(folder):
    return load_file(folder / "model.safetensors")


def same_weights(a, b):
    ours, theirs = weights(a), weights(b)
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
