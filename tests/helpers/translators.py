"""Tiny translation models from English to German, each in the files that its kind is published in."""

import io
import json

import sentencepiece
import tiny
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.m2m_100 import tokenization_m2m_100
from transformers.models.mbart50 import tokenization_mbart50
from transformers.models.nllb import tokenization_nllb

GERMAN = [
    ["die Katze", "ein Hund", "meine Schwester", "der Lehrer", "ein alter Mann", "der Fluss"],
    ["sieht", "liebt", "findet", "malt", "erwähnt"],
    ["das Haus", "einen grünen Baum", "die Stadt", "etwas Brot", "12 Bücher", "den Morgen"],
]
# The model's type, and its codes for English, German and a language that it lacks. `xx` is written as Ukrainian is.
KINDS = {
    "nllb": ("m2m_100", "eng_Latn", "deu_Latn", "xxx_Cyrl"),
    "m2m100": ("m2m_100", "en", "de", "xx"),
    "mbart50": ("mbart", "en_XX", "de_DE", "xx_XX"),
    "marian": ("marian", "en", "de", "xx"),
    "marian with codes": ("marian", "eng", "deu", "xxx"),
    "t5": ("t5", "en", "de", "xx"),
}
_UNUSED = ["quixotic jazz puzzles vex wjatka", "zwanzig quirlige Jaguare boxen zyklisch"]
_SIZES = {"d_model": 32, "max_position_embeddings": 96, "scale_embedding": True, "dropout": 0.0} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}


def table(count=400, seed=0):
    grammars = {"en": tiny.ENGLISH, "de": GERMAN, "xx": tiny.UKRAINIAN}
    return {name: tiny.documents(grammar, count, 1, seed) for name, grammar in grammars.items()}


def write_table(path, columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _train_pieces(path, texts, kind, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*texts, *_UNUSED * 9]),
        model_writer=model,
        model_type=kind,
        vocab_size=230,
        character_coverage=1,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    path.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [pieces.id_to_piece(i) for i in range(3, len(pieces))]


def _write_tokenizer(folder, kind):
    def write(name, content):
        (folder / name).write_text(json.dumps(content))

    def numbered(names):
        write("vocab.json", {name: i for i, name in enumerate(dict.fromkeys(names))})

    texts, pieces = table(), folder / "sentencepiece.bpe.model"
    both = [*texts["en"], *texts["de"]]
    if kind.startswith("marian"):
        sides = (("source.spm", "en"), ("target.spm", "de"))
        names = sorted(name for file, own in sides for name in _train_pieces(folder / file, texts[own], "unigram"))
        numbered(["</s>", "<unk>", *names, *([">>deu<<", ">>nld<<"] if "codes" in kind else []), "<pad>"])
        languages = {"source_lang": KINDS[kind][1], "target_lang": "gmw" if "codes" in kind else "de"}
        write("tokenizer_config.json", languages)
    elif kind == "m2m100":
        numbered(["<s>", "<pad>", "</s>", "<unk>", *sorted(_train_pieces(pieces, both, "bpe"))])
        codes = [f"__{code}__" for code in tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]]
        write("tokenizer_config.json", {"src_lang": None, "tgt_lang": None, "additional_special_tokens": codes})
    elif kind == "mbart50":
        _train_pieces(pieces, both, "unigram")
        write("tokenizer_config.json", {"tokenizer_class": "MBart50Tokenizer", "src_lang": None, "tgt_lang": None})
        write("special_tokens_map.json", {"additional_special_tokens": tokenization_mbart50.FAIRSEQ_LANGUAGE_CODES})
    elif kind == "nllb":
        _train_pieces(pieces, both, "bpe")
        write("tokenizer_config.json", {"tokenizer_class": "NllbTokenizer"})
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_special_tokens({"extra_special_tokens": tokenization_nllb.FAIRSEQ_LANGUAGE_CODES})
        tokenizer.save_pretrained(folder)
    else:
        prefix = ["translate English to German:"] * 20
        _train_pieces(folder / "spiece.model", both + prefix, "unigram", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        write("tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", "extra_ids": 2})


def save(folder, kind, steps=0):
    """With `steps` of training, it translates the grammars' sentences."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": KINDS[kind][0]}))
    _write_tokenizer(folder, kind)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    eos, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    config = _SIZES | {"eos_token_id": eos, "pad_token_id": pad, "vocab_size": len(tokenizer)}
    config["decoder_start_token_id"] = eos if KINDS[kind][0] in ("m2m_100", "mbart") else pad
    config["vocab_size"] += 8 * (kind == "m2m100")
    if kind == "t5":
        tasks = {"translation_en_to_de": {"prefix": "translate English to German: "}}
        config |= {"d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "task_specific_params": tasks}
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(KINDS[kind][0], **config))
    if kind.startswith("marian"):
        model.generation_config.update(bad_words_ids=[[pad]], forced_eos_token_id=eos, num_beams=4)
    optimizer, texts = torch.optim.Adam(model.parameters(), 5e-3), table(16 * steps, seed=1)
    for step in range(steps):
        a, b = ("de", "en") if step % 2 and kind in ("nllb", "m2m100", "mbart50") else ("en", "de")
        batch, _ = encode(tokenizer, kind, a, b, *(texts[name][16 * step :][:16] for name in (a, b)))
        batch["labels"][batch["labels"] == pad] = -100
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def encode(tokenizer, kind, source, target, texts, translations=None):
    """As the guide says to. Returns a batch, and the forced first token."""
    codes = dict(zip(("en", "de", "xx"), KINDS[kind][1:], strict=True))
    prefix, forced = "", None
    if kind == "t5":
        prefix = f"translate English to {'German' if target == 'de' else '<xx>'}: "
    elif kind.startswith("marian"):
        prefix = f">>{codes[target]}<< " if "codes" in kind or target == "xx" else ""
    else:
        if kind == "m2m100":
            tokenizer.lang_code_to_token["xx"] = "__xx__"
            tokenizer.lang_token_to_id["__xx__"] = tokenizer.convert_tokens_to_ids("__xx__")
        tokenizer.src_lang, tokenizer.tgt_lang = codes[source], codes[target]
        code = codes[target]
        forced = tokenizer.get_lang_id(code) if kind == "m2m100" else tokenizer.convert_tokens_to_ids(code)
    inputs = [prefix + text for text in texts]
    return tokenizer(inputs, text_target=translations, padding=True, return_tensors="pt"), forced


def translate(folder, kind, source, target, texts):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    batch, forced = encode(tokenizer, kind, source, target, texts)
    written = model.generate(**batch, forced_bos_token_id=forced, num_beams=1, max_length=60)
    return tokenizer.batch_decode(written, skip_special_tokens=True)
