"""The Hub client against a local server. The client reads its settings on import, so each call is a process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi

from tokengraft.pipeline.hub.repository import Pin, fetch, pin_model, retried
from tokengraft.pipeline.system.errors import InputError

COMMIT = "c" * 40
TOKEN, PASSWORD = "hf_" + "madeupfortests" * 2, "made-up-password"
SHARDS = {"model.embed_tokens.weight": "model-1.safetensors", "model.norm.weight": "model-2.safetensors"}
FILES = {
    "config.json": b'{"architectures": ["LlamaForCausalLM"]}',
    "tokenizer.json": b"{}",
    "README.md": b"card",
    "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}).encode(),
    "model-1.safetensors": b"1" * 100,
    "model-2.safetensors": b"2" * 50,
    "pytorch_model.bin": b"pickle",
}
SCRIPT = """
import json, sys, traceback
from dataclasses import asdict
from tokengraft.pipeline.hub import repository as hub
hub._WAITS_SECONDS = (0.01,) * 4
hub._TIMEOUT_SECONDS_IF_CACHED = 0.3
answers = []
for reference, part in json.loads(sys.argv[1]):
    hub._TIMEOUT_SECONDS = 0.3 if "slow" in reference else 15
    try:
        if part == "dataset":
            answers.append(asdict(hub.pin_dataset(reference)))
            continue
        pin = hub.Pin(**json.loads(json.dumps(asdict(hub.pin_model(reference, "model")))))
        folder = hub.fetch(pin, part)
        answers.append(asdict(pin) | {"present": sorted(path.name for path in folder.iterdir())})
    except hub.InputError as error:
        answers.append({"error": str(error), "traceback": traceback.format_exc()})
assert not {"torch", "transformers"} & set(sys.modules)
print(json.dumps(answers))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        is_api, name = self.path.startswith("/api/"), self.path.rpartition("/")[2]
        if "slow" in self.path or self.server.stalled:
            self.server.finished.wait()
        elif "missing" in self.path:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif "nobranch" in self.path:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif "broken" in self.path:
            self.answer(503)
        elif self.is_busy():
            self.answer(int(self.path.partition("busy")[2][:3]), self.server.wait_headers)
        elif "gated" in self.path and not is_api:
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        elif is_api:
            files = [{"rfilename": name, "size": len(content)} for name, content in FILES.items()]
            self.answer(200, body=json.dumps({"id": "org/model", "sha": COMMIT, "siblings": files}).encode())
        else:
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(FILES[name]).hexdigest()}, FILES[name])

    def is_busy(self):
        """For the first question about a repository, and for the first HEAD and GET of its tokenizer."""
        if "busy" not in self.path or (self.command, self.path) in self.server.refused:
            return False
        self.server.refused.add((self.command, self.path))
        return self.path.startswith("/api/") or self.path.endswith("tokenizer.json")

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.stalled, server.finished = [], False, threading.Event()
        server.refused, server.wait_headers = set(), {"Retry-After": 0}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def ask(server, tmp_path):
    def ask(*requests, **settings):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGINGFACE_"))}
        endpoint = f"http://user:{PASSWORD}@127.0.0.1:{server.server_port}"
        own = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", SCRIPT, json.dumps(requests)]
        done = subprocess.run(command, env=inherited | own | settings, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        for secret in (TOKEN, PASSWORD):
            assert secret not in done.stdout + done.stderr
        ask.stderr = done.stderr
        return json.loads(done.stdout)

    return ask


def test_only_the_part_asked_for_is_downloaded(ask):
    parts = ask(*(("org/model", part) for part in ("tokenizer", "embeddings", "weights")))
    assert parts[0]["present"] == ["README.md", "config.json", "tokenizer.json"]
    assert [name for name in parts[1]["present"] if name.endswith("safetensors")] == ["model-1.safetensors"]
    assert set(FILES) - set(parts[2]["present"]) == {"pytorch_model.bin"}
    assert (parts[0]["revision"], parts[0]["is_causal"]) == (COMMIT, True)


def test_a_cached_model_needs_no_hub(ask, server):
    request = ("org/model", "weights")
    (first,) = ask(request)
    server.paths.clear()
    assert ask(request) == [first]
    assert len([path for path in server.paths if "org/model" in path]) == 1
    assert not ask.stderr
    server.stalled = True
    for settings in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert ask(request, **settings) == [first | {"files": []}]
        assert not ask.stderr


def test_each_fault_is_named_and_no_secret_is(ask, server):
    expected = {
        "org/missing": "no such repository",
        "org/model@nobranch": "no such revision",
        "org/gated": "it is gated; accept its terms",
        "org/slow": "took too long",
        "org/broken": "failing (HTTP 503)",
        f"http://user:{PASSWORD}@127.0.0.1/org/model?token={TOKEN}": "neither a folder nor a Hub id",
    }
    for answer, words in zip(ask(*((name, "weights") for name in expected)), expected.values(), strict=True):
        assert words in answer["error"]
    assert "unset HF_HUB_OFFLINE" in ask(("org/model", "weights"), HF_HUB_OFFLINE="1")[0]["error"]
    server.shutdown()
    server.socket.close()
    assert "cannot be reached" in ask(("org/model", "weights"))[0]["error"]


def test_a_busy_hub_is_asked_again(ask):
    requests = [(f"org/busy{status}", part) for status in (429, 503) for part in ("tokenizer", "dataset")]
    answers = ask(*requests, HF_HUB_VERBOSITY="error")  # as the command sets it: the client's warnings quote addresses
    assert [answer.get("revision") for answer in answers] == [COMMIT] * 4
    assert "tokenizer.json" in answers[0]["present"] and "tokenizer.json" in answers[2]["present"]


def test_retries_end_and_heed_the_hub(ask, server):
    server.wait_headers = {"Retry-After": 3600}
    names = ("missing", "broken", "busy429")
    assert "limiting requests" in ask(*((f"org/{name}", "tokenizer") for name in names))[2]["error"]
    assert [sum(name in path for path in server.paths) for name in names] == [1, 5, 1]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"Retry-After": 7}, 7), ({"RateLimit": '"api";r=0;t=9'}, 9), ({"RateLimit": '"api";r=40;t=200'}, 1), ({}, 1)],
)
def test_a_retry_waits_as_long_as_the_hub_asks(server, monkeypatch, headers, seconds):
    server.wait_headers, waits = headers, []
    monkeypatch.setattr(time, "sleep", waits.append)
    api = HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
    assert retried(lambda: api.model_info("org/busy503")).sha == COMMIT and waits == [seconds]


@pytest.mark.parametrize(
    ("config", "weights", "kind", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "model.safetensors", "causal", None),
        ({"architectures": ["XLMRobertaForMaskedLM"]}, "model.safetensors", "masked", None),
        ({"model_type": "bert"}, "model.safetensors", "masked", None),
        ({"architectures": ["GPT2LMHeadModel"]}, "pytorch_model.bin", "causal", None),
        ({"architectures": ["GPT2LMHeadModel"]}, "tf_model.h5", "causal", "weights"),
        ({"architectures": ["BertModel"]}, "model.safetensors", None, None),
        ({"architectures": ["BertForMultipleChoice"]}, "model.safetensors", None, "cannot be compared"),
        ({"quantization_config": {"quant_method": "awq"}}, "model.safetensors", None, r"quantized \(awq\)"),
    ],
)
def test_a_pin_tells_what_kind_of_model_it_is(tmp_path, config, weights, kind, words):
    for name, content in {"config.json": json.dumps(config), "tokenizer.json": "{}", weights: "12345"}.items():
        (tmp_path / name).write_text(content)
    pin = pin_model(str(tmp_path), "model")
    assert (pin.is_causal, pin.is_masked) == (kind == "causal", kind == "masked")
    if words:
        with pytest.raises(InputError, match=words):
            pin.require_model("model")
    else:
        assert pin.problem is None


def test_folders_that_will_not_do(tmp_path):
    with pytest.raises(InputError, match="holds no tokenizer"):
        pin_model(str(tmp_path), "model")
    with pytest.raises(InputError, match="is gone"):
        fetch(Pin(str(tmp_path / "moved"), None), "weights")
