"""Writing corpus files in tests, and reading them back."""

import csv
import io
import json

from tokengraft.pipeline.config.corpus import CorpusSettings
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.corpus.read import read_files


def table_text(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def documents_in(path, **settings):
    return [text for text in read_files(expand(str(path), "corpus.train"), CorpusSettings(**settings)) if text]
