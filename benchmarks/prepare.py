"""Build the benchmarks' corpora, questions and tokenizers from their public sources. Files that exist are kept."""

import argparse
import hashlib
import json
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

import sources
from runner import read_documents
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tokengraft.pipeline.system.files import replacing

TEST_BYTES = 160_000
VOCABULARY_SIZE = 8192
END = "<|endoftext|>"
# GPT-2's pattern, with single digits, and with combining marks kept in their words.
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
_SHORT_MODULE = 20_000
_OTHER_RECORDS, _SENTENCES_PER_OTHER_RECORD = 100, 10
_ASKED_PASSAGES, _QUESTIONS_PER_PASSAGE = 100, 3


@dataclass(frozen=True)
class Corpus:
    """Lengths are in characters."""

    read: Callable[[Path], sources.Works]
    record: int = 1800
    """A record ends with the paragraph that takes it to this length."""
    shortest_record: int = 500
    test_opening: int = 4500
    """How much of a work is kept, so that a split spans many."""
    train_opening: float = math.inf
    train_bytes: int = 8_000_000
    shared_span: int = 60
    """A training record that has this much in common with the test text is dropped."""
    may_test: Callable[[str, list[str]], bool] = lambda name, paragraphs: True


def _is_short_module(name: str, paragraphs: list[str]) -> bool:
    """These are tested whole, as a module's opening is mostly prose. A package's modules are too much alike."""
    return "/" not in name and len("\n".join(paragraphs)) <= _SHORT_MODULE


CORPORA = {
    "de": Corpus(sources.german, train_opening=16_000),
    "en": Corpus(sources.english, test_opening=6000),
    "uk": Corpus(sources.ukrainian),
    "hi": Corpus(sources.hindi, record=1200),
    "ja": Corpus(sources.japanese, record=800, test_opening=2000, train_bytes=6_000_000),
    "zh": Corpus(sources.chinese, record=300, shortest_record=250, test_opening=2000),
    "python": Corpus(sources.python, test_opening=_SHORT_MODULE, shared_span=100, may_test=_is_short_module),
}
PARALLEL = {"flores": sources.flores, "ntrex": sources.ntrex}
QUESTIONS = {f"questions-{code}": partial(sources.xquad, language=code) for code in ("de", "en")}
QUESTIONS["questions-ja"] = sources.jsquad
WITH_TOKENIZER = ("de", "uk", "hi", "python")
WITH_OTHER_DOMAIN = ("de", "uk", "hi")


def records(paragraphs: list[str], corpus: Corpus, opening: float) -> list[str]:
    groups: list[list[str]] = [[]]
    for paragraph in paragraphs:
        if len("\n".join(groups[-1])) >= corpus.record:
            groups.append([])
        groups[-1].append(paragraph)
    texts = [text for text in map("\n".join, groups) if len(text) >= corpus.shortest_record]
    return [text for text, end in zip(texts, accumulate(map(len, texts)), strict=True) if end <= opening]


def split(works: sources.Works, corpus: Corpus) -> tuple[list[str], list[str]]:
    """Train and test. Works are taken in the order of their names' hashes, and none is on both sides."""
    names = sorted(works, key=lambda name: hashlib.sha1(name.encode()).digest())

    def take(candidates: Iterable[str], budget: int, opening: float) -> dict[str, list[str]]:
        taken = {}
        for name in candidates:
            taken[name] = records(works[name], corpus, opening)
            if (budget := budget - _size(taken[name])) <= 0:
                break
        return taken

    def spans(text: str) -> Iterator[str]:
        return (text[i : i + corpus.shared_span] for i in range(len(text) - corpus.shared_span + 1))

    tested = take((name for name in names if corpus.may_test(name, works[name])), TEST_BYTES, corpus.test_opening)
    trained = take((name for name in names if name not in tested), corpus.train_bytes, corpus.train_opening)
    train, test = (list(chain.from_iterable(taken.values())) for taken in (trained, tested))
    test_spans = {span for text in test for span in spans(text)}
    return [text for text in train if test_spans.isdisjoint(spans(text))], test


def train_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    """By the `tokenizers` trainer, so that a change to tokengraft's own does not move the target."""
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE, special_tokens=[END], initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def prepare_language(bench: Path, language: str) -> None:
    folder, tokenizer = bench / "corpora" / language, bench / "tokenizers" / language
    if not (folder / "train.jsonl").exists():
        corpus = CORPORA[language]
        train, test = split(corpus.read(bench / "downloads"), corpus)
        if not train:
            sys.exit(f"The sources of {language} gave no training text; delete {bench / 'downloads'} and run again.")
        _write_texts(folder / "test.jsonl", test)
        _write_texts(folder / "train.jsonl", train)
    if language in WITH_TOKENIZER and not (tokenizer / "tokenizer.json").exists():
        train_tokenizer(read_documents(folder / "train.jsonl")).save_pretrained(tokenizer)


def prepare_parallel(bench: Path, name: str) -> None:
    path = bench / "corpora" / f"{name}.jsonl"
    if path.exists():
        return
    rows = PARALLEL[name](bench / "downloads")
    if name == "flores":
        for language in WITH_OTHER_DOMAIN:
            texts = sources.joined([row[language] for row in rows], _SENTENCES_PER_OTHER_RECORD)
            _write_texts(bench / "corpora" / language / "other.jsonl", texts[:_OTHER_RECORDS])
    _write_rows(path, rows)


def prepare_questions(bench: Path, name: str) -> None:
    """Passages are taken in rounds, one of each article, and stay in their source's order."""
    path = bench / "tasks" / f"{name}.jsonl"
    if path.exists():
        return
    articles = []
    for article in QUESTIONS[name](bench / "downloads"):
        distinct = (list({row["question"]: row for row in passage}.values()) for passage in article)
        articles.append(
            [_evenly(own, _QUESTIONS_PER_PASSAGE) for own in distinct if len(own) >= _QUESTIONS_PER_PASSAGE]
        )
    chosen: list[tuple[int, int]] = []
    for turn in range(max(map(len, articles))):
        places = [(i, turn) for i, article in enumerate(articles) if turn < len(article)]
        chosen += _evenly(places, min(len(places), _ASKED_PASSAGES - len(chosen)))
    _write_rows(path, (row for i, turn in sorted(chosen) for row in articles[i][turn]))


def _evenly(items: list, count: int) -> list:
    return [items[i * len(items) // count] for i in range(count)]


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def _write_texts(path: Path, texts: list[str]) -> None:
    _write_rows(path, ({"text": text} for text in texts))
    print(f"{path}: {len(texts):,} records, {_size(texts):,} bytes", flush=True)


def _write_rows(path: Path, rows: Iterable[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="the folder to build")
    builders = dict.fromkeys(CORPORA, prepare_language) | dict.fromkeys(PARALLEL, prepare_parallel)
    builders |= dict.fromkeys(QUESTIONS, prepare_questions)
    parser.add_argument("--only", nargs="+", choices=builders, default=list(builders))
    arguments = parser.parse_args()
    credits = arguments.bench / "corpora/SOURCES.md"
    if not credits.exists():
        credits.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("SOURCES.md"), credits)
    for name in arguments.only:
        builders[name](arguments.bench, name)


if __name__ == "__main__":
    main()
