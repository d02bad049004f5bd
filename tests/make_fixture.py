"""Make a release's fixture with that release's own code: python tests/make_fixture.py COMMIT tests/fixtures/VERSION

The folder must already hold the release's program.py.
"""

import argparse
import contextlib
import hashlib
import json
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMON = """model: source
language: uk
corpus: {train: uk.jsonl, retain: en.jsonl}
eval: {passages: 2, samples: 1}
device: cpu
"""
TRAINING = "train: {tokens: 512, sequence_length: 32}\n"
WORKFLOWS = {
    "replace": TRAINING + "tokenizer: {vocab_size: 340}\nexport: [gguf]\n",
    "extend": TRAINING + "tokenizer: {mode: extend, vocab_size: 380}\n",
    "sweep": "train.tokens: 0\ntokenizer.vocab_size: 340\nmatrix:\n  init.method: [mean, retok]\n",
}
ENCODER = """model: encoder
corpus: {train: en.jsonl}
tokenizer: {mode: prune}
train: {tokens: 512}
eval: {passages: 2}
device: cpu
"""
AUTO = ("init.method=auto", "init.candidates=[mean, retok]", "init.probe_tokens=256", "eval.control=true")
COMMANDS = (
    *((f"{name}.yaml",) for name in WORKFLOWS),
    ("replace.yaml", "--name", "auto", *(word for setting in AUTO for word in ("--set", setting))),
    ("replace.yaml", "--name", "untrained", "--set", "train.tokens=256", "--until", "init"),
    # Its record still names the trained model of the first settings.
    ("replace.yaml", "--name", "reused"),
    ("replace.yaml", "--name", "reused", "--set", "init.method=retok", "--until", "init"),
    ("extend.yaml", "--name", "chosen", "--set", "tokenizer={mode: auto}"),
    ("extend.yaml", "--name", "read-only", "--set", "tokenizer.read_only=true"),
    ("replace.yaml", "--name", "composed", "--set", "init.hypernetwork=network", "--set", "train.tokens=0"),
    ("encoder.yaml",),
)
HYPERNETWORK = ("corpus.retain=en.jsonl", "train.tokens=2048", "train.sequence_length=32", "device=cpu")


def write_inputs():
    import running
    import task_models
    import tiny

    english, ukrainian = tiny.documents(tiny.ENGLISH), tiny.documents(tiny.UKRAINIAN)
    tokenizer = tiny.byte_level(english)
    tiny.save(Path("source"), tokenizer, tiny.pretrained(tokenizer, [*english, *ukrainian[:10]]))
    running.write_jsonl(Path("uk.jsonl"), ukrainian)
    running.write_jsonl(Path("en.jsonl"), english)
    for name, text in WORKFLOWS.items():
        Path(f"{name}.yaml").write_text(COMMON + text)
    task_models.save_sentence_encoder(Path("encoder"), [*english, *ukrainian])
    shutil.rmtree("inner")
    Path("encoder.yaml").write_text(ENCODER)


def write_hypernetwork():
    """Its 7 MB do not shrink with the model, so the large matrices keep only their signs, which compress."""
    from running import invoke_json
    from safetensors.torch import load_file, save_file

    settings = (f"--set={setting}" for setting in HYPERNETWORK)
    invoke_json("hypernetwork", "source", "--corpus", "uk.jsonl", "--out", "network", *settings)
    invoke_json("gc", "--yes")
    tensors = load_file(path := "network/hypernetwork.safetensors")
    coarse = {name: part.sign() * part.abs().mean() for name, part in tensors.items() if part.numel() > 30_000}
    save_file(tensors | coarse, path)


def answers(exports):
    """What the release says of each run."""
    from running import invoke_json

    def exported(name, format_name):
        folder = exports / f"{name}.{format_name}"
        invoke_json("export", name, folder, "--format", format_name)
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}

    runs = {
        name: {
            "exports": {one: exported(name, one) for one in (("hf", "gguf") if name == "replace" else ("hf",))},
            "stages": {
                stage: sorted(Path(folder).name for folder in (shown["folder"], *shown["steps"].values()))
                for stage, shown in invoke_json("inspect", name)["stages"].items()
            },
        }
        for name in invoke_json("status")["runs"]
    }
    return {"runs": runs, "compare": invoke_json("compare", *WORKFLOWS, "auto")["runs"]}


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith(".hashes.json") else member


def make(commit, fixture, scratch):
    commit = subprocess.check_output(["git", "rev-parse", commit], text=True).strip()
    subprocess.run(["git", "archive", "--prefix=release/", "--output", scratch / "release.tar", commit], check=True)
    with tarfile.open(scratch / "release.tar") as archive:
        archive.extractall(scratch, filter="data")
    sys.path[:0] = [str(scratch / "release" / folder) for folder in (".typing", "tests", "tests/helpers")]
    from running import invoke_json

    from tokengraft import pipeline

    assert Path(pipeline.__file__).is_relative_to(scratch), "an installed tokengraft hides the release's"
    (scratch / "project").mkdir()
    with contextlib.chdir(scratch / "project"):
        write_inputs()
        write_hypernetwork()
        for arguments in COMMANDS:
            invoke_json("run", *arguments)
        expected = {"commit": commit} | answers(scratch / "exports")
        with tarfile.open(fixture / "project.tar.xz", "w:xz") as archive:
            archive.add(".", filter=anonymous)
        (fixture / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        runpy.run_path(str(fixture / "program.py"), run_name="__main__")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        make(given.commit, given.folder.absolute(), Path(temporary))
