"""Tiny real tokenizers and models, and text for them."""

import hashlib
import random

import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tokengraft.pipeline.align.signal import TokenizerPair, compute_signal
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.vocab.files import as_vocabulary

SHARED_FOLDER = None
"""Where a test session keeps the weights that it has pretrained."""
END = "<|endoftext|>"
ENGLISH = [
    ["the cat", "a dog", "my sister", "the teacher", "an old man", "the river"],
    ["sees", "loves", "finds", "paints", "remembers"],
    ["the house", "a green tree", "the city", "some bread", "12 books", "the morning"],
]
UKRAINIAN = [
    ["кіт", "собака", "моя сестра", "вчитель", "старий чоловік", "річка"],
    ["бачить", "любить", "знаходить", "малює", "згадує"],
    ["будинок", "зелене дерево", "місто", "трохи хліба", "12 книжок", "ранок"],
]


def documents(grammar, count=60, sentences=12, seed=0):
    """With one seed, the two grammars give translations of each other."""
    draw = random.Random(seed)
    return [
        " ".join(" ".join(draw.choice(slot) for slot in grammar) + "." for _ in range(sentences)) for _ in range(count)
    ]


def byte_level(texts, size=330, specials=(END,), **roles):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **(roles or {"bos_token": END, "eos_token": END}))


def sentencepiece(
    tokens=("▁", "t", "h", "e", "a", "é", "▁t", "he", "▁the"), merges=(("▁", "t"), ("h", "e"), ("▁t", "he"))
):
    """Shaped like Llama 2's: byte fallback, a space in front, and no pre-tokenizer."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens]
    vocab = {name: i for i, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, list(merges), unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def listed(*tokens):
    """A tokenizer of just END and these tokens, in this order, for cases worked out on paper."""
    tokenizer = Tokenizer(models.Unigram([(END, 0.0), *((token.replace(" ", "▁"), -1.0) for token in tokens)], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 1200}
_DECODER = {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "gpt_neox": {"intermediate_size": 48, "tie_word_embeddings": False},
    "phi": _DECODER | {"tie_word_embeddings": False},  # has a head bias
    "gpt2": {},
    "gemma2": _DECODER | {"head_dim": 16},  # scales its embeddings and caps its logits
    "qwen2": _DECODER | {"tie_word_embeddings": True},
}


def model(tokenizer, architecture="llama", seed=0, **config):
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    settings = _SIZES | ARCHITECTURES.get(architecture, _DECODER) | ids | {"vocab_size": len(tokenizer)} | config
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).eval()
    if (bias := built.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias, std=0.1)
    return built


def pretrained(tokenizer, texts, architecture="llama", steps=150, settles=False, **config):
    """A model that has learned the texts' grammar. One that `settles` comes out alike however a CPU rounds."""
    built = model(tokenizer, architecture, **config)
    if not SHARED_FOLDER:
        return _pretrain(built, tokenizer, texts, steps, settles)
    recipe = tokenizer.backend_tokenizer.to_str(), tokenizer.bos_token_id, texts, architecture, steps, settles, config
    path = SHARED_FOLDER / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()}.pt"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            torch.save((_pretrain(built, tokenizer, texts, steps, settles).state_dict(), torch.get_rng_state()), path)
    weights, random_state = torch.load(path)
    built.load_state_dict(weights)
    torch.set_rng_state(random_state)  # so that a test draws alike, whether or not it came first
    return built


def _pretrain(built, tokenizer, texts, steps, settles):
    stream = torch.from_numpy(as_vocabulary(tokenizer).stream(texts))
    optimizer = torch.optim.Adam(built.parameters(), 1e-2)
    for step in range(steps):
        if settles:
            optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - step / steps))
        ids = stream[torch.randint(len(stream) - 48, (8, 1)) + torch.arange(48)]
        ids[:, 0] = tokenizer.bos_token_id
        built(ids, labels=ids).loss.backward()
        if settles:
            torch.nn.utils.clip_grad_norm_(built.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return built


def save(folder, tokenizer, built=None, **options):
    tokenizer.save_pretrained(folder)
    if built is not None:
        built.save_pretrained(folder, **options)
    return folder


def pairing(source, target, settings=None, **texts):
    workflow = build_workflow({"model": "tiny", "device": "cpu", "precision": "fp32"}, settings or {})
    return TokenizerPair(as_vocabulary(source), as_vocabulary(target), workflow, CorpusSample(**texts))


def graft(source, target, rows, settings=None, links=None, donor=None, load_model=None, **texts):
    """`rows` is a Rows, or the table of a tied model."""
    paired = pairing(source, target, settings, **texts)
    if not isinstance(rows, Embeddings):
        table = torch.as_tensor(rows, dtype=torch.float32)
        rows = Embeddings(table, table)
    return Graft(
        paired.source,
        paired.target,
        paired.settings,
        paired.texts,
        stored_rows=rows,
        links=compute_signal("pieces", paired).links | (links or {}),
        load_model=load_model,
        donor=donor,
    )
