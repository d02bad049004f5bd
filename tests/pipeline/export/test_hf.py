"""The hf export, and AutoTokenizer on every folder that we write."""

import json
import os
import shutil
import subprocess
import sys

import architectures
import pytest
import tiny
import torch
from grafting import edit_json, load, transplant
from serving_models import FACTS
from tokenizers import Tokenizer
from torch.testing import assert_close
from transformers import AutoTokenizer, Qwen2Tokenizer

from tokengraft.pipeline.checkpoint.surgery import PLAIN_TOKENIZER_FILE, PROBES, check_loads_faithfully
from tokengraft.pipeline.export.card import CardFacts
from tokengraft.pipeline.export.hf import export_hf
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.vocab.files import as_vocabulary

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
CHAT = [{"role": "user", "content": "кіт бачить 12 книжок"}]


def exported(folder, architecture, english, target, **config):
    source = architectures.save(folder / "source", architecture, english, **config)
    target = as_vocabulary(target)
    target.options["chat_template"] = TEMPLATE
    transplant(source, target, folder / "model")
    export_hf(folder / "model", folder / "out", FACTS)
    return folder / "out"


def saved_ids(folder):
    return [encoding.ids for encoding in Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(list(PROBES))]


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "qwen2", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("family", ["byte_level", "sentencepiece"])
def test_auto_tokenizer_gives_the_saved_ids(tmp_path, english, target_tokenizer, architecture, family):
    """Even beside a config.json, where it may silently swap in the architecture's own pipeline."""
    target = target_tokenizer if family == "byte_level" else tiny.sentencepiece()
    out = exported(tmp_path, architecture, english, target)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer(list(PROBES)).input_ids, len(tokenizer)) == (saved_ids(out), len(target))
    assert (out / PLAIN_TOKENIZER_FILE).exists() == (architecture == "qwen2")


def test_qwen2_with_its_own_pipeline_needs_no_extra_file(tmp_path, english):
    source = architectures.save(tmp_path / "source", "qwen2", english)
    transplant(source, as_vocabulary(Qwen2Tokenizer.from_pretrained(source)), tmp_path / "out")
    assert "auto_map" not in read_json(tmp_path / "out/tokenizer_config.json")
    assert check_loads_faithfully(tmp_path / "out")["texts_compared"] > len(PROBES)


def test_the_check_notices_a_rebuilt_pipeline(tmp_path, english, target_tokenizer):
    out = exported(tmp_path, "qwen3", english, target_tokenizer)
    edit_json(out / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    with pytest.raises(InputError, match=r"encodes .* differently"):
        check_loads_faithfully(out)


def test_the_folder_stands_alone_and_tells_its_story(tmp_path, source_folder, target_tokenizer):
    """It holds no tokenizer file of the source, which converters would prefer to the new one."""
    source, model, out = shutil.copytree(source_folder, tmp_path / "source"), tmp_path / "model", tmp_path / "out"
    (source / "README.md").write_text("---\nlicense: apache-2.0\ntags: [old]\n---\nAbout the source.")
    (source / "LICENSE").write_text("terms")
    transplant(source, as_vocabulary(target_tokenizer), model)
    for name in ("tokenizer.model", "merges.txt", "manifest.json", "input.safetensors"):
        (model / name).write_text("stale")
    ids = torch.arange(20)[None]
    logits = load(model)(ids).logits
    scores = {"bits_per_byte": 1.5, "languages": {"a|b": {"bits_per_byte": 1.25}}, "speed": {"inputs_per_second": 7}}
    metrics = {"source": scores, "init": {"bits_per_byte": 1.75}}
    report = export_hf(model, out, CardFacts(str(source), None, source, "uk", {"Initializer": "retok"}, metrics))
    shutil.rmtree(model)
    assert_close(load(out)(ids).logits, logits)
    assert report["llama_cpp_pretokenizer"] == "gpt-2"
    assert {path.name for path in out.iterdir()} == {
        *("LICENSE", "README.md", "config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    }
    card = (out / "README.md").read_text()
    for fact in (
        "license: apache-2.0",
        "language:\n- uk",
        "| Initializer | retok |",
        "| bits per byte | 1.500 | 1.750 | lower |",
        r"in a\|b | 1.250 |",
    ):
        assert fact in card
    assert "a second" not in card
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize(
    ("architecture", "rope", "older"),
    [
        ("llama", {"rope_type": "linear", "factor": 2.0}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gpt_neox", {"partial_rotary_factor": 0.5}, {"rotary_emb_base": 500.0, "rotary_pct": 0.5}),
    ],
)
def test_rotary_settings_are_also_spelled_for_version_4(tmp_path, english, target_tokenizer, architecture, rope, older):
    out = exported(tmp_path, architecture, english, target_tokenizer, rope_parameters={"rope_theta": 500.0} | rope)
    assert older.items() <= read_json(out / "config.json").items()
    ids = torch.arange(40)[None]
    assert_close(load(out)(ids).logits, load(tmp_path / "model")(ids).logits)


IN_VERSION_4 = """
import json, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
assert transformers.__version__.startswith("4.57")
folders, probes, chat = json.load(sys.stdin)
answers = []
for folder in folders:
    tokenizer, trusting = (AutoTokenizer.from_pretrained(folder, trust_remote_code=trust) for trust in (None, True))
    model = (AutoModelForMaskedLM if "bert" in folder else AutoModelForCausalLM).from_pretrained(folder)
    logits = model(torch.arange(6, 46)[None]).logits[0, -1].tolist()
    ids = [one(probes).input_ids for one in (tokenizer, trusting)]
    answers.append([ids, len(tokenizer), tokenizer.apply_chat_template(chat), logits])
print(json.dumps(answers))
"""


@pytest.mark.slow
def test_transformers_4_reads_the_same_export(tmp_path, english, ukrainian, target_tokenizer):
    """The export avoids the class names and options of version 5, which version 4 and its tools reject."""
    packages = os.environ.get("TOKENGRAFT_TRANSFORMERS_4") or tmp_path / "packages"
    if not os.environ.get("TOKENGRAFT_TRANSFORMERS_4"):
        install = [sys.executable, "-m", "pip", "install", "-q", "--target", packages, "transformers==4.57.*"]
        subprocess.run(install, check=True)
    folders = []
    for name in architectures.ALL:
        target = architectures.tokenizer_for(name, ukrainian) if name in architectures.MASKED else target_tokenizer
        rope = {"rope_parameters": {"rope_theta": 500.0}} if name in ("llama", "qwen2", "gpt_neox", "phi") else {}
        folders.append(exported(tmp_path / name, name, english, target, **rope))
    named = tiny.byte_level(ukrainian, specials=(tiny.END, "<eot>"), extra_special_tokens={"eot_token": "<eot>"})
    named.chat_template = {"default": "{{ messages[0].content }}{{ eot_token }}", "tool_use": "tools"}
    transplant(folders[0], as_vocabulary(named), tmp_path / "named")
    folders.append(tmp_path / "named")
    # `kernels` is optional, and each version of it suits only one major version of transformers.
    command = [sys.executable, "-c", f"import sys; sys.modules['kernels'] = None{IN_VERSION_4}"]
    settings = os.environ | {"PYTHONPATH": str(packages), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    request = json.dumps([list(map(str, folders)), PROBES, CHAT])
    done = subprocess.run(command, input=request, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for folder, (ids, size, chat, logits) in zip(folders, json.loads(done.stdout), strict=True):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (ids, size) == ([saved_ids(folder)] * 2, len(tokenizer)), folder
        assert chat == tokenizer.apply_chat_template(CHAT, return_dict=False), folder
        assert logits == pytest.approx(load(folder)(torch.arange(6, 46)[None]).logits[0, -1].tolist(), abs=1e-4), folder
