"""A tiny real tokenizer of each family, shaped like a well-known model's, and a way to run the stage on it."""

import json
import random
from pathlib import Path

import tiny
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.tokenizer.build import build_tokenizer
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import PRETOKENIZERS

ENGLISH = [*tiny.documents(tiny.ENGLISH), "é a 0 1 2 3 4 5 6 7 8 9"]
CHAT_TEMPLATE = "{% for m in messages %}<think>{{ m.content }}<|im_end|>{% endfor %}"


def babble(letters, words=400, documents=60, seed=0):
    """Text of made-up words with Zipf's frequencies, for when a grammar's few words would run out of merges."""
    draw = random.Random(seed)
    lexicon = ["".join(draw.choices(letters, k=draw.randint(2, 8))) for _ in range(words)]
    weights = [1 / rank for rank in range(1, words + 1)]
    return [" ".join(draw.choices(lexicon, weights, k=80)) + "." for _ in range(documents)]


def held_by(count, text):
    """Distinct documents with the same words."""
    return [text + "." * i for i in range(count)]


CYRILLIC = babble("абвгдежзиклмнопрст")
TEXTS = CorpusSample(CYRILLIC[:50], CYRILLIC[50:])


def write(folder: Path, tokenizer, config=None, model_config=None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config or {}))
    (folder / "config.json").write_text(json.dumps(model_config or {}))
    return folder


def byte_level(texts=ENGLISH, size=330, lacking=""):
    """Like GPT-2's, or with bytes lacking like SmolLM2's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(lacking))
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens([tiny.END])
    return tokenizer, {"eos_token": tiny.END}


def llama3():
    """Markers after the model's own ids, a nested post-processor, digits in threes and a chat template."""
    tokenizer, config = byte_level()
    words = pre_tokenizers.Split(Regex(PRETOKENIZERS["llama-bpe"][0][0]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.add_special_tokens(["<|bos|>", "<|im_end|>", "<|pad|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    bos = [("<|bos|>", tokenizer.token_to_id("<|bos|>"))]
    template = processors.TemplateProcessing(single="<|bos|> $A", pair="<|bos|> $A <|bos|> $B", special_tokens=bos)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id("<|pad|>"), pad_token="<|pad|>")
    return tokenizer, config | {"bos_token": "<|bos|>", "pad_token": "<|pad|>", "chat_template": CHAT_TEMPLATE}


def sentencepiece():
    """Like Llama 2's: byte fallback, no pre-tokenizer, single digits, and every split of a token as a merge."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
    learner.train_from_iterator(ENGLISH, trainers.BpeTrainer(vocab_size=110, show_progress=False))
    names = sorted(learner.get_vocab(), key=learner.token_to_id)
    splits = [(name[:cut], name[cut:]) for name in names for cut in range(1, len(name))]
    wrapped = tiny.sentencepiece(names, [pair for pair in splits if set(pair) <= set(names)])
    return wrapped.backend_tokenizer, {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def unigram():
    """Like XLM-R's, whose files name no roles."""
    names = [name for name in sentencepiece()[0].get_vocab() if not name.startswith("<")]
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(name, 0.0) for name in specials] + [(name, -5.0) for name in sorted(names)]
    tokenizer = Tokenizer(models.Unigram(pieces, 3))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([*specials, AddedToken("<mask>", lstrip=True)])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), trim_offsets=False)
    return tokenizer, {}


def wordpiece():
    """Like uncased BERT's, whose files name no roles either."""
    names = sorted(name for name in sentencepiece()[0].get_vocab() if not name.startswith("<") and name != "▁")
    pieces = [name[1:] if name.startswith("▁") else "##" + name for name in names]
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    every = dict.fromkeys([*pieces, *(name for name in names if len(name) == 1), *specials])
    tokenizer = Tokenizer(models.WordPiece({name: i for i, name in enumerate(every)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.BertProcessing(*((n, tokenizer.token_to_id(n)) for n in ("[SEP]", "[CLS]")))
    return tokenizer, {}


FAMILIES = {make.__name__: make for make in (byte_level, llama3, sentencepiece, unigram, wordpiece)}
WITH_MERGES = ("byte_level", "llama3", "sentencepiece")


class Stage:
    """Runs the tokenizer stage in a fresh folder each time, and keeps the last report and folder."""

    def __init__(self, tmp_path_factory):
        self._new_folder = lambda: tmp_path_factory.mktemp("tokenizer")
        self.folders = {name: self.write(*make()) for name, make in FAMILIES.items()}

    def write(self, *tokenizer_and_configs):
        return write(self._new_folder(), *tokenizer_and_configs)

    def source(self, name):
        return load_vocabulary(self.folders.get(name, name))

    def __call__(self, source, texts=TEXTS, adopt=None, workflow=None, terms=(), **settings):
        if adopt:
            settings |= {"mode": "adopt", "from": "it"}
        if terms:
            settings |= {"mode": "extend", "words_file": "terms.txt"}
        built = build_workflow({"model": "tiny", "tokenizer": {"mode": "replace"} | settings} | (workflow or {}), {})
        self.out = self._new_folder()
        source, adopt = (self.folders.get(name, name) for name in (source, adopt))
        fields = {"retain_share": built.corpus.retain_share, "for_gguf": "gguf" in built.export, "terms": terms}
        request = Request.of(source, texts, built.tokenizer, built.seed, **fields)
        self.report = build_tokenizer(request, source, adopt, self.out)
        return load_vocabulary(self.out)


def ids_of(vocabulary, text):
    return vocabulary.encode([text])[0].tolist()


def pieces_of(vocabulary, text):
    return [vocabulary.label(i) for i in ids_of(vocabulary, text)]


def round_trip(vocabulary, text):
    return vocabulary.decode(ids_of(vocabulary, text))
