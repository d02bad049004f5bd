"""The public sources of the benchmarks' text, and how each is read. SOURCES.md has their credits and licences."""

import json
import re
import sysconfig
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.request import urlretrieve

from tokengraft.pipeline.system.files import replacing

Works = dict[str, list[str]]
"""The paragraphs of each article, story or module, by its name."""
Asked = list[list[dict]]
"""An article's passages, each as its questions: `context`, `question` and `answers`."""


@dataclass(frozen=True)
class Repository:
    """A commit on GitHub. What is fetched from it is kept in `downloads`."""

    name: str
    commit: str

    def file(self, downloads: Path, path: str) -> str:
        url = f"https://raw.githubusercontent.com/{self.name}/{self.commit}/{path}"
        return _download(url, downloads / self.name / self.commit / path).read_text("utf-8-sig")

    def files(self, downloads: Path, pattern: str) -> dict[str, str]:
        """By path, from an archive of the whole repository."""
        url = f"https://github.com/{self.name}/archive/{self.commit}.zip"
        with zipfile.ZipFile(_download(url, downloads / self.name / f"{self.commit}.zip")) as archive:
            members = {member.partition("/")[2]: member for member in archive.namelist()}
            return {
                path: archive.read(member).decode("utf-8-sig", "replace").replace("\r\n", "\n")
                for path, member in sorted(members.items())
                if fnmatchcase(path, pattern)
            }


def _download(url: str, path: Path) -> Path:
    if not path.exists():
        print(f"Downloading {url}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            urlretrieve(url, draft)
    return path


KLEXIKON = Repository("dennlinger/klexikon", "c909f387")
ONE_STOP_ENGLISH = Repository("nishkalavallabhi/OneStopEnglishCorpus", "37f8db3")
GUM = Repository("amir-zeldes/gum", "72ce5ac14")
HINDI_DISCOURSE = Repository("midas-research/hindi-discourse", "d367959")
PRATHAM_BOOKS = Repository("global-asp/pb-source", "9ea530d")
XQUAD = Repository("google-deepmind/xquad", "7d30520")
JAQUAD = Repository("SkelterLabsInc/JaQuAD", "23f5d72cc273c49b35e2d9efe0f51757aa1770bd")
JGLUE = Repository("yahoojapan/JGLUE", "6f071c09316baae89c3d083a90985b4b1cb9968c")
CMRC = Repository("ymcui/cmrc2018", "c0eb1b6")
OPUS_TEST_SETS = Repository("Helsinki-NLP/OPUS-MT-testsets", "ac0f19c0b")
NTREX = Repository("MicrosoftTranslator/NTREX", "8561f6a")

_GERMAN_REFERENCES = re.compile(r"^== (Siehe auch|Literatur|Weblinks|Einzelnachweise|Anmerkungen|Quellen)", re.M)
# The other genres are not licensed for commercial use.
_GUM_GENRES = ("academic", "bio", "court", "interview", "news", "voyage")
_CITATION = re.compile(r" ?\[\d[\d,– -]*\]")
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]*\s*$")
_SENTENCES_PER_PARAGRAPH = 5
_MARKUP = re.compile(r"\{\{|\[\[|\\[a-z]+|</?[a-z]+>|https?://|\ufffd")
_CJK = "[\u3001-\u9fff\uff00-\uffef]"
_STRAY_SPACE = re.compile(rf" (?=[,.;:!?।](?: |$))| (?={_CJK})|(?<={_CJK}) ")
# Tests, generated tables, and what differs from one installation to the next.
_LEFT_OUT_OF_PYTHON = re.compile(
    r"(^|/)(tests?|idlelib|lib2to3|distutils|encodings|pydoc_data|(site|dist)-packages|config-[^/]*)/"
    r"|_sysconfigdata|sitecustomize|html/entities"
)
_BEFORE_DEFINITION = re.compile(r"(?<=\n)\n(?= *(?:def |async def |class |@))")
_FLORES_CODES = {
    "en": "eng_Latn",
    "de": "deu_Latn",
    "uk": "ukr_Cyrl",
    "hi": "hin_Deva",
    "ja": "jpn_Jpan",
    "zh": "zho_Hans",
}
_NTREX_CODES = {"en": "src.eng", "de": "ref.deu", "uk": "ref.ukr", "hi": "ref.hin", "ja": "ref.jpn", "zh": "ref.zho-CN"}


def german(downloads: Path) -> Works:
    """An article has a sentence a line, a blank line after each paragraph, and headings such as `== Leben`."""
    works = {}
    for path, text in KLEXIKON.files(downloads, "data/raw/wiki/*.txt").items():
        blocks = _GERMAN_REFERENCES.split(text)[0].split("\n\n")
        works[path] = _sentences_only(block for block in blocks if not block.startswith("="))
    return _tidy(works)


def english(downloads: Path) -> Works:
    news = ONE_STOP_ENGLISH.files(downloads, "Texts-SeparatedByReadingLevel/Adv-Txt/*.txt")
    works = {path: text.split("\n") for path, text in news.items()}
    for genre in _GUM_GENRES:
        documents = GUM.files(downloads, f"dep/GUM_{genre}_*.conllu")
        works |= {path: _conllu_paragraphs(text) for path, text in documents.items()}
    return _tidy({path: _sentences_only(paragraphs) for path, paragraphs in works.items()})


def ukrainian(downloads: Path) -> Works:
    from ua_gec import Corpus

    documents = [one for one in Corpus(partition="all") if one.meta.annotator_id == 1 and not one.meta.is_sensitive]
    return _tidy({document.doc_id: document.target.split("\n") for document in documents})


def hindi(downloads: Path) -> Works:
    stories = defaultdict(list)
    for row in json.loads(HINDI_DISCOURSE.file(downloads, "discourse_dataset.json")).values():
        stories[f"story {row['Story_no']}"].append(row["Sentence"])
    works = {name: joined(sentences, _SENTENCES_PER_PARAGRAPH) for name, sentences in stories.items()}
    for path, book in PRATHAM_BOOKS.files(downloads, "hi/[0-9]*.md").items():
        # `#` starts the title or a page, and `*` a credit.
        works[path] = [line for line in book.split("\n") if not line.startswith(("#", "* "))]
    return _tidy(works | _squad_articles([XQUAD.file(downloads, "xquad.hi.json")]))


def japanese(downloads: Path) -> Works:
    return _tidy(_squad_articles(JAQUAD.files(downloads, "data/*/jaquad_*.json").values()))


def chinese(downloads: Path) -> Works:
    works = _squad_articles([XQUAD.file(downloads, "xquad.zh.json")])
    for split in ("dev", "trial"):
        for passage in json.loads(CMRC.file(downloads, f"data/cmrc2018_{split}.json")):
            works.setdefault(passage["title"], []).append(passage["context_text"])
    return _tidy(works)


def python(downloads: Path) -> Works:
    """The standard library of the Python that runs this. A paragraph is a definition, with its whitespace."""
    library = Path(sysconfig.get_path("stdlib"))
    names = sorted(path.relative_to(library).as_posix() for path in library.rglob("*.py"))
    kept = [name for name in names if not _LEFT_OUT_OF_PYTHON.search(name)]
    return {name: _BEFORE_DEFINITION.split((library / name).read_text("utf-8")) for name in kept}


def flores(downloads: Path) -> list[dict[str, str]]:
    path = "datasets/facebook/flores/flores200_dataset/devtest/{}.devtest"
    return _aligned({name: OPUS_TEST_SETS.file(downloads, path.format(code)) for name, code in _FLORES_CODES.items()})


def ntrex(downloads: Path) -> list[dict[str, str]]:
    path = "NTREX-128/newstest2019-{}.txt"
    return _aligned({name: NTREX.file(downloads, path.format(code)) for name, code in _NTREX_CODES.items()})


def xquad(downloads: Path, language: str) -> list[Asked]:
    """Its files are parallel, and the English decides, so that every language gets the same questions."""
    english, own = (_squad_questions(XQUAD.file(downloads, f"xquad.{code}.json")) for code in ("en", language))

    def is_short(row: dict) -> bool:
        return len(row["context"]) <= 900 and len(row["answers"][0].split()) <= 4

    return [
        [
            [row for judged, row in zip(*passage, strict=True) if is_short(judged)]
            for passage in zip(*article, strict=True)
        ]
        for article in zip(english, own, strict=True)
    ]


def jsquad(downloads: Path) -> list[Asked]:
    text = JGLUE.file(downloads, "datasets/jsquad-v1.3/valid-v1.3.json").replace(" [SEP] ", "\\n")

    def is_short(row: dict) -> bool:
        return 150 <= len(row["context"]) <= 450 and max(map(len, row["answers"])) <= 12

    return [[list(filter(is_short, passage)) for passage in article] for article in _squad_questions(text)]


def joined(sentences: list[str], count: int) -> list[str]:
    return [" ".join(sentences[i : i + count]) for i in range(0, len(sentences), count)]


def _aligned(texts: dict[str, str]) -> list[dict[str, str]]:
    """From a file of a sentence a line for each language."""
    columns = [text.rstrip("\n").split("\n") for text in texts.values()]
    return [dict(zip(texts, map(str.strip, row), strict=True)) for row in zip(*columns, strict=True)]


def _squad_articles(files: Iterable[str]) -> Works:
    works: Works = {}
    for text in files:
        for article in json.loads(text)["data"]:
            works.setdefault(article["title"], []).extend(paragraph["context"] for paragraph in article["paragraphs"])
    return works


def _squad_questions(text: str) -> list[Asked]:
    def tidy(text: str) -> str:
        return text.replace("\ufeff", "").strip()

    def row(context: str, asked: dict) -> dict:
        answers = list(dict.fromkeys(tidy(answer["text"]) for answer in asked["answers"]))
        return {"context": tidy(context), "question": tidy(asked["question"]), "answers": answers}

    articles = (article["paragraphs"] for article in json.loads(text)["data"])
    return [[[row(one["context"], asked) for asked in one["qas"]] for one in article] for article in articles]


def _conllu_paragraphs(document: str) -> list[str]:
    paragraphs = [""]
    for sentence in document.split("\n\n"):
        if re.search(r"^# newpar", sentence, re.M):
            paragraphs.append("")
        if text := re.search(r"^# text = (.*)", sentence, re.M):
            paragraphs[-1] += " " + _CITATION.sub("", text[1])
    return paragraphs


def _sentences_only(paragraphs: Iterable[str]) -> list[str]:
    """Headings, captions and the items of lists do not end as a sentence does."""
    return list(filter(_SENTENCE_END.search, paragraphs))


def _tidy(works: Works) -> Works:
    """In NFC and with single spaces, less the paragraphs that hold markup or that their work repeats."""

    def tidy(paragraph: str) -> str:
        words = unicodedata.normalize("NFC", paragraph).replace("\ufeff", "").split()
        return _STRAY_SPACE.sub("", " ".join(words))

    return {
        name: [one for one in dict.fromkeys(map(tidy, paragraphs)) if one and not _MARKUP.search(one)]
        for name, paragraphs in works.items()
    }
