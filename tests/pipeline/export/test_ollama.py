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
from families import sentencepiece
from running import wait_for
from serving_models import FACTS, exported, gemma_style, save, trained_with, wrapped
from tokenizers import processors

from tokengraft.pipeline.export.gguf import export_gguf
from tokengraft.pipeline.vocab.files import as_vocabulary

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
# As Qwen3's and Granite 4's are built. Ollama writes JSON without spaces, so this does too.
_JSON = "tojson(separators=(',', ':'))"
WITH_CALLS = (
    "{% if tools or messages[0].role == 'system' %}<|turn|>system\n"
    "{{ messages[0].content ~ '\n\n' if messages[0].role == 'system' }}"
    "{% if tools %}<tools>{% for tool in tools %}{{ '\n' ~ tool | JSON }}{% endfor %}</tools>{% endif %}"
    "<|done|>{% endif %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'tool' %}"
    "{{ '<|turn|>user' if loop.previtem.role != 'tool' }} <result>{{ m.content }}</result>"
    "{{ '<|done|>' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% else %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ '\n' if m.content or not loop.first }}"
    '<call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | JSON }}}\n</call>'
    "{% endfor %}<|done|>{% endif %}{% endfor %}<|turn|>assistant\n"
).replace("JSON", _JSON)
TEMPLATES["calls"] = WITH_CALLS
TEMPLATES["only_lists_tools"] = "{% if tools %}<|turn|>tools\n{{ tools | " + _JSON + " }}<|done|>{% endif %}" + _TURNS
_PARAMETERS = {
    "type": "object",
    "required": ["city"],
    "properties": {"city": {"type": "string", "description": "Its name"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"The {name} there", "parameters": _PARAMETERS}}
    for name in ("time", "weather", "tide")
]
# The architecture, the tokenizer, and whether Ollama 0.24 cuts text as that does.
CUTS = [
    ("llama", "smollm", True),
    ("llama", "qwen35", False),
    ("qwen3", "qwen2", True),
    ("qwen3_5", "qwen35", False),
    ("gemma3", gemma_style, True),
    ("gemma3", sentencepiece, False),
    ("gemma3", "qwen2", False),
]
HINDI = "नमस्ते दुनिया, हिन्दी भाषा 1234567 the cat sees"


def export(folder, english, template):
    tokenizer = tiny.byte_level(english, specials=(tiny.END, "<|turn|>", "<|done|>"))
    if template and "bos_token" in template:
        opening = processors.TemplateProcessing(f"{tiny.END} $A", special_tokens=[(tiny.END, 0)])
        tokenizer.backend_tokenizer.post_processor = opening
    tokenizer.chat_template = template
    model = tiny.model(tokenizer, eos_token_id=[0, 2], max_position_embeddings=2048)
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
    assert "TEMPLATE" not in modelfile and "REQUIRES 0.30.0" in modelfile and "chat template" in caplog.text


def test_tools_are_in_the_template_or_else_need_an_ollama_that_reads_jinja(tmp_path, english):
    modelfile = export(tmp_path / "json", english, WITH_CALLS)[1]
    assert "range $i, $tool := .Tools" in modelfile and "if .ToolCalls }}<call>" in modelfile
    assert "REQUIRES" not in modelfile
    as_tags = WITH_CALLS.replace(f"call.function.arguments | {_JSON}", "call.function.arguments | xmlattr")
    modelfile = export(tmp_path / "tags", english, as_tags)[1]
    assert "TEMPLATE" in modelfile and ".Tools" not in modelfile and "REQUIRES 0.30.0" in modelfile


def export_cut(folder, english, family, cut):
    target = trained_with(cut, [HINDI]) if isinstance(cut, str) else as_vocabulary(wrapped(*cut()))
    return target, exported(save(folder / "source", family, english), target, folder).parent


@pytest.mark.parametrize(("family", "cut", "is_alike"), CUTS)
def test_a_cut_that_an_older_ollama_lacks_needs_a_newer_one(tmp_path, english, family, cut, is_alike):
    out = export_cut(tmp_path, english, family, cut)[1]
    assert ("\nREQUIRES 0.30.0\n" not in (out / "Modelfile").read_text("utf-8")) == is_alike
    assert ("needs Ollama 0.30.0" not in (out / "README.md").read_text("utf-8")) == is_alike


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
        options = {"num_thread": 1, "num_ctx": 2048, "num_predict": 1}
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["calls", "only_lists_tools"])
def test_ollama_shows_tools_calls_and_results_as_transformers_does(tmp_path, english, ollama, name):
    (env, port), tokenizer = ollama, export(tmp_path, english, TEMPLATES[name])[0]
    subprocess.run(["ollama", "create", name], cwd=tmp_path / "out", env=env, check=True, capture_output=True)
    calls = [{"function": {"name": tool, "arguments": {"city": "Graz"}}} for tool in ("time", "tide")]
    asked, result = {"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "noon"}
    for messages in (
        CHAT[:1],
        [SYSTEM, CHAT[0], asked, result, result],
        [CHAT[0], asked | {"content": "I will look"}, result, asked, result, *CHAT[1:]],
    ):
        expected = tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=True)
        shown = chat(port, model=name, messages=messages, tools=TOOLS, _debug_render_only=True)
        assert shown["_debug_info"]["rendered_template"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("family", "cut", "is_alike"), CUTS)
def test_the_pinned_ollama_cuts_alike_just_where_the_modelfile_says(tmp_path, english, ollama, family, cut, is_alike):
    (env, port), (target, out) = ollama, export_cut(tmp_path, english, family, cut)
    subprocess.run(["ollama", "create", "cut"], cwd=out, env=env, check=True, capture_output=True)
    read = chat(port, model="cut", messages=[{"role": "user", "content": HINDI}], keep_alive=0)["prompt_eval_count"]
    assert (read == len(target.tokenizer.encode(HINDI).ids)) == is_alike
