"""Installed outside the checkout, and on real models."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_an_install_from_git_runs_the_demo_workflow(tmp_path):
    """On pythia-70m and with small budgets, to be quick, and with this environment's libraries."""
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    package = f"git+{(tmp_path / 'clone').as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    # A path in a .pth file lends its packages, but not the editable install of the checkout.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    install = [
        tmp_path / "venv/bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
    ]
    subprocess.run([*install, package], check=True)
    smaller = [
        "model=EleutherAI/pythia-70m",
        "corpus.max_mb=0.5",
        "corpus.generated_tokens=1024",
        "tokenizer.mode=replace",
        "tokenizer.vocab_size=2048",
    ]
    smaller += ["train.tokens=1024", "eval.passages=2", "eval.samples=0", "eval.prompts=2"]
    command = [
        tmp_path / "venv/bin/tokengraft",
        "run",
        "demo",
        "--json",
        *(word for one in smaller for word in ("--set", one)),
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE)
    metrics = json.loads(done.stdout)["metrics"]
    assert metrics["trained"]["bytes_per_token"] > metrics["source"]["bytes_per_token"]
    assert metrics["trained"]["bits_per_byte"] < 1.5 * metrics["source"]["bits_per_byte"]
    assert (tmp_path / "outputs/runs/demo/report.html").exists()
    offline = subprocess.run(
        [*command, "--name", "again"],
        cwd=tmp_path,
        env=environment | {"HF_HUB_OFFLINE": "1"},
        check=True,
        stdout=subprocess.PIPE,
    )
    assert all(stage["cached"] for stage in json.loads(offline.stdout)["stages"].values())
