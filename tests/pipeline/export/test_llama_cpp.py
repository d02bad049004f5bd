"""Exports, run by a real llama.cpp. `make test-all` installs one; otherwise its programs must be on PATH."""

import json
import shutil
import subprocess
from itertools import islice
from pydoc_data.topics import topics

import numpy as np
import pytest
import tiny
import torch
from families import CYRILLIC, ENGLISH, sentencepiece
from grafting import load
from running import invoke_json, write_jsonl
from serving_models import FACTS, FAMILIES, exported, gemma_style, serving_source, trained_with, wrapped
from serving_models import save as save_source
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.checkpoint.surgery import PROBES
from tokengraft.pipeline.corpus.read import read_ua_gec
from tokengraft.pipeline.export.gguf import export_gguf
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import PRETOKENIZERS

gguf = pytest.importorskip("gguf")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="no llama.cpp on PATH")]

MIXED = "\n".join(PROBES)
# By default llama.cpp keeps keys and values in 16 bits.
EXACT = ("-t", 1, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup")
GERMAN = [
    ["Die Regierung", "Der Bürgermeister", "Meine Schwester", "Die Universität", "Ein Schriftsteller"],
    ["beschreibt", "unterstützt", "veröffentlicht", "untersucht", "verändert"],
    ["die Geschichte", "eine Entscheidung", "die Bevölkerung", "das Gebäude", "die Wirtschaft"],
]


def llama(program, *arguments, text=""):
    done = subprocess.run([program, *map(str, arguments)], input=text.encode(), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def llama_ids(path, text):
    return json.loads(llama("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", text=text))


def llama_logits(path, prompt):
    llama("llama-debug", "-m", path, "-p", prompt, *EXACT, "--save-logits", "--logits-output-dir", path.parent)
    return np.fromfile(path.with_name(f"llamacpp-{path.stem}.bin"), np.float32)


def llama_text(path, prompt, tokens):
    greedy = ("-n", tokens, "--temp", 0, "--ignore-eos", "-no-cnv", "--no-display-prompt")
    # It prints from a thread that it does not wait for, so on a busy machine its closing blank line may never come.
    for _ in range(50):
        if (text := llama("llama-completion", "-m", path, "-p", prompt, *greedy, *EXACT)).endswith(b"\n\n"):
            break
    return text.removesuffix(b"\n\n")


def assert_same_greedy_text(path, folder, prompt, tokens=16):
    vocabulary = load_vocabulary(folder)
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder).encode(prompt)])
    assert llama_ids(path, prompt) == ids[0].tolist()
    new = load(folder).generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)[0, ids.shape[1] :]
    expected = b"".join(vocabulary.tokens[i] for i in new.tolist() if not vocabulary.special[i])
    assert expected and llama_text(path, prompt, tokens) == expected


def run_and_export(workflow, folder, *options, until="init"):
    tasks.run(workflow | {"export": ["gguf"]}, name="r", outputs=folder / "outputs", until=until)
    for name, more in (("hf", ()), ("gguf", options)):
        invoke_json("export", "r", folder / name, "--format", name, *more, "--outputs", folder / "outputs")
    return folder / "gguf/model.gguf", folder / "hf"


@pytest.mark.parametrize("name", PRETOKENIZERS)
def test_each_pretokenizer_gives_the_same_ids(tmp_path, source_folder, name):
    target, text = trained_with(name, [MIXED]), f"{MIXED}<think> {MIXED[::-1]}"
    assert llama_ids(exported(source_folder, target, tmp_path), text) == target.tokenizer.encode(text).ids


def metaspace_style():
    """As transformers 5 writes Llama 2's and Mistral's."""
    tokenizer, roles = sentencepiece()
    tokenizer.normalizer, tokenizer.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer, roles


@pytest.mark.parametrize("mode", ["extend", "prune"])
@pytest.mark.parametrize("style", [sentencepiece, metaspace_style, gemma_style])
def test_a_sentencepiece_style_run_gives_the_same_ids_and_text(tmp_path, workflow, style, mode):
    tokenizer = wrapped(*style())
    source = tiny.save(tmp_path / "source", tokenizer, tiny.model(tokenizer, initializer_range=0.2))
    corpus = write_jsonl(tmp_path / "corpus.jsonl", CYRILLIC if mode == "extend" else ENGLISH)
    workflow |= {"model": str(source), "corpus": {"train": str(corpus)}, "init": {"method": "retok"}}
    workflow["tokenizer"] = {"mode": mode, "vocab_size": len(tokenizer) + (300 if mode == "extend" else -30)}
    path, folder = run_and_export(workflow, tmp_path)
    text = " ".join([*CYRILLIC[:9], *ENGLISH[:3], MIXED, CYRILLIC[0][::-1], "two  spaces,   three"])
    assert llama_ids(path, text) == AutoTokenizer.from_pretrained(folder).encode(text)
    assert_same_greedy_text(path, folder, f"{CYRILLIC[0][:40]} the cat")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_the_same_logits_and_text(tmp_path, english, ukrainian, target_tokenizer, name):
    source, prompt = save_source(tmp_path / "source", name, english), ukrainian[0][:200]
    can_untie = FAMILIES[name][0] not in ("gemma", "gemma2")
    path = exported(source, as_vocabulary(target_tokenizer), tmp_path, untie=can_untie)
    expected = load(tmp_path / "model")(torch.tensor([target_tokenizer.encode(prompt)])).logits[0, -1]
    # llama.cpp looks GELU up in a table of 16-bit values.
    tolerance = 1e-2 if name.startswith("gemma") else 2e-3
    assert llama_logits(path, prompt) == pytest.approx(expected.numpy(), abs=tolerance)
    assert_same_greedy_text(path, tmp_path / "model", prompt)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen2_moe", "qwen3_5", "granite4_hybrid_moe"])
def test_q8_0_is_what_llama_quantize_makes(tmp_path, english, ukrainian, target_tokenizer, name):
    plain = exported(save_source(tmp_path / "source", name, english), as_vocabulary(target_tokenizer), tmp_path)
    export_gguf(tmp_path / "model", tmp_path / "q8", FACTS, "q8_0")
    ours, theirs = tmp_path / "q8/model.gguf", tmp_path / "theirs.gguf"
    llama("llama-quantize", plain, theirs, "Q8_0", 1)

    def content(path):
        return {part.name: (part.tensor_type.name, part.data.tobytes()) for part in gguf.GGUFReader(path).tensors}

    assert content(ours) == content(theirs)
    assert np.array_equal(llama_logits(ours, ukrainian[0][:200]), llama_logits(theirs, ukrainian[0][:200]))


def test_a_replaced_smollm2_continues_as_it_does_in_transformers(tmp_path, english, ukrainian):
    source = fetch(pin_model("HuggingFaceTB/SmolLM2-135M", "model"), "weights")
    words = [text for text in load_vocabulary(source).texts[:6000] if text]
    target = trained_with("qwen35", [*words, *english, *ukrainian, MIXED], 8192)
    path = exported(source, target, tmp_path)
    assert llama_ids(path, MIXED) == target.tokenizer.encode(MIXED).ids
    assert_same_greedy_text(path, tmp_path / "model", "The best way to learn a new language is")


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"])
def test_an_extended_model_continues_as_it_does_in_transformers(tmp_path, model):
    texts, size = tiny.documents(GERMAN), len(load_vocabulary(fetch(pin_model(model, "model"), "tokenizer")))
    retain = write_jsonl(tmp_path / "en.jsonl", tiny.documents(tiny.ENGLISH))
    workflow = {
        "model": model,
        "language": "de",
        "corpus": {"train": str(write_jsonl(tmp_path / "de.jsonl", texts)), "retain": str(retain)},
        "tokenizer": {"mode": "extend", "vocab_size": size + 48, "priced_tokens": 1024},
        "init": {"method": "retok"},
    }
    path, folder = run_and_export(workflow, tmp_path)
    text = f"{texts[0]}\n{MIXED}"
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    assert max(ids) >= size and llama_ids(path, text) == ids
    # With bf16 weights llama.cpp rounds the activations too, which decides a near tie otherwise.
    llama("llama-quantize", path, exact := path.with_name("exact.gguf"), "F32", 1)
    assert_same_greedy_text(exact, folder, "Meine Schwester untersucht die Geschichte. In English, this means")


def test_a_served_model_gives_the_same_ids_and_text(tmp_path):
    text = tiny.documents(tiny.UKRAINIAN, 1, seed=5)[0]
    path, folder = run_and_export(serving_source(tmp_path, [text]), tmp_path, until="train")
    ids, vocabulary = AutoTokenizer.from_pretrained(folder).encode(f"{text}\n{MIXED}"), load_vocabulary(folder)
    assert max(ids) >= vocabulary.written and len(vocabulary) < len(load_vocabulary(tmp_path / "source"))
    assert llama_ids(path, f"{text}\n{MIXED}") == ids
    assert_same_greedy_text(path, folder, text.partition(".")[0])


@torch.no_grad()
def test_read_only_tokens_are_silent_in_chats_and_after_q4_k_m(tmp_path):
    """`-s` shows the figures. llama.cpp gives only a prompt's last logits, so transformers reads its file too."""
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", list(islice(read_ua_gec(), 200))
    size, files = len(AutoTokenizer.from_pretrained(name)), {"train": texts[:-1], "retain": list(topics.values())[:12]}
    workflow = {
        "model": name,
        "corpus": {key: str(write_jsonl(tmp_path / f"{key}.jsonl", part)) for key, part in files.items()},
        "tokenizer": {"mode": "extend", "read_only": True, "vocab_size": size + 4096, "priced_tokens": 256},
        "init": {"method": "retok"},
    }
    path, folder = run_and_export(workflow, tmp_path)
    llama("llama-quantize", path, small := path.with_name("small.gguf"), "Q4_K_M", 1)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [
        ("Who wrote Faust, and what is it about?", "Goethe wrote it. A scholar makes a pact with the devil."),
        ("List three primes as JSON.", '```json\n{"primes": [2, 3, 5]}\n```\nLet me know if you need more! 😊'),
        (texts[-1][:200], texts[-1][200:400]),
    ]
    turns = ([{"role": "user", "content": asked}, {"role": "assistant", "content": reply}] for asked, reply in chats)
    prompts = [tokenizer.apply_chat_template(one, tokenize=False) for one in turns]
    prompts += [tiny.documents(GERMAN)[0][:300], "the " * 64, "def f(x):\n    return x * 2\n" * 4, MIXED[:200]]
    for title, source, options in (("stored", folder, {}), ("Q4_K_M", small.parent, {"gguf_file": small.name})):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)
        logits = (model(torch.tensor([tokenizer.encode(prompt)])).logits[0] for prompt in prompts)
        chances = torch.cat([one.log_softmax(-1)[:, size:].logsumexp(-1) for one in logits]).double().exp()
        print(f"{title}: at most {chances.max():.0e} at {len(chances)} places")  # noqa: T201
        assert chances.max() < 1e-6
    for prompt in prompts[:3]:
        assert torch.from_numpy(llama_logits(small, prompt[:-20])).softmax(-1)[size:].sum() < 1e-6
