"""The Modelfile. `make test-all` installs the Ollama that the slow tests start."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest
import tiny
from running import wait_for
from serving_models import FACTS
from tokenizers import processors

from tokengraft.pipeline.export.gguf import export_gguf

pytest.importorskip("gguf")

_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}<|turn|>assistant\n"
TEMPLATES = {
    "default_system": "{% if messages[0].role != 'system' %}<|turn|>system\nBe brief.<|done|>\n{% endif %}" + _TURNS,
    "start_token": "{{ bos_token }}" + _TURNS,
    "quotes_and_braces": _TURNS.replace("<|done|>", '""" {{ \'{{ .Prompt }}\' }} \\ é<|done|>'),
}
SYSTEM = {"role": "system", "content": "the river"}
CHAT = [
    {"role": "user", "content": "the cat sees"},
    {"role": "assistant", "content": "a dog"},
    {"role": "user", "content": "my sister"},
]


def export(folder, english, template):
    tokenizer = tiny.byte_level(english, specials=(tiny.END, "<|turn|>", "<|done|>"))
    if template and "bos_token" in template:
        opening = processors.TemplateProcessing(f"{tiny.END} $A", special_tokens=[(tiny.END, 0)])
        tokenizer.backend_tokenizer.post_processor = opening
    tokenizer.chat_template = template
    model = tiny.model(tokenizer, eos_token_id=[0, 2])
    export_gguf(tiny.save(folder / "model", tokenizer, model), folder / "out", FACTS)
    return tokenizer, (folder / "out/Modelfile").read_text("utf-8")


def test_a_base_model_gets_its_prompt_as_it_is_and_every_stop_token(tmp_path, english):
    assert export(tmp_path, english, None)[1].splitlines()[1:] == [
        "FROM ./model.gguf",
        'TEMPLATE """{{ .Prompt }}"""',
        'PARAMETER stop "<|endoftext|>"',
        'PARAMETER stop "<|done|>"',
    ]


def test_the_template_leaves_the_start_token_to_ollama(tmp_path, english):
    template = export(tmp_path, english, TEMPLATES["start_token"])[1].split('"""')[1]
    assert r'{{ "<|done|>\n<|turn|>assistant\n" }}' in template and tiny.END not in template


def test_a_template_that_differs_from_turn_to_turn_is_left_out(tmp_path, english, caplog):
    modelfile = export(tmp_path, english, _TURNS.replace("m.role", "loop.index"))[1]
    assert "TEMPLATE" not in modelfile and "add a TEMPLATE to the Modelfile" in caplog.text


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """The environment and the port of a server of the tests' own."""
    if not shutil.which("ollama"):
        pytest.skip("no Ollama on PATH")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    home = str(tmp_path_factory.mktemp("ollama"))
    env = os.environ | {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["ollama", "serve"], env=env, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(listens, server)
            yield env, port
        finally:
            server.terminate()


def chat(port, **request):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        options = {"num_thread": 1, "num_ctx": 512, "num_predict": 1}
        connection.request("POST", "/api/chat", json.dumps(request | {"stream": False, "options": options}))
        reply = json.load(connection.getresponse())
    assert "error" not in reply, reply
    return reply


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_builds_the_prompt_that_transformers_does(tmp_path, english, ollama, name):
    (env, port), tokenizer = ollama, export(tmp_path, english, TEMPLATES[name])[0]
    subprocess.run(["ollama", "create", name], cwd=tmp_path / "out", env=env, check=True, capture_output=True)
    for messages in (CHAT[:1], CHAT, [SYSTEM, *CHAT]):
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        shown = chat(port, model=name, messages=messages, _debug_render_only=True)
        assert shown["_debug_info"]["rendered_template"] == expected.removeprefix(tiny.END)
        read = chat(port, model=name, messages=messages)["prompt_eval_count"]
        assert read == len(tokenizer.encode(expected, add_special_tokens=False))
