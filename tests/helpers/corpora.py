"""Writing corpus files in tests, and reading them back."""

import csv
import io
import json

from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.paths import expand
from tokengraft.pipeline.corpus.read import read_documents
from tokengraft.pipeline.corpus.readers.records import Tally, text_of


def table_text(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def documents_in(path, key="corpus.train", **settings):
    given = CorpusSettings(**settings)
    documents = read_documents(expand(str(path), key), given, Tally(given.skip_broken))
    return [text_of(document) for document in documents if document]
