"""Which text has a say in a translation model's tokenizer: every language that it is to go on reading or writing."""

from collections import defaultdict
from dataclasses import replace

from tokengraft.pipeline.corpus.folder import Language
from tokengraft.pipeline.corpus.pairs import as_table
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.vocab.languages import Languages, Table


def for_translation(request: Request, languages: Languages, tables: dict[str, list[Table]]) -> Request:
    """New tokens are learned from the run's own language, and leave the others cut as they were. `prune` keeps all.

    `tables` is by split, and has all but the corpus and the training pairs.
    """
    given = request.texts
    retained = next(name for name in (*languages.unwritten, languages.pivot, "retained") if name != languages.own)
    splits: dict[str, defaultdict[str, list[str]]] = {split: defaultdict(list) for split in ("train", "validation")}
    for split, found in splits.items():
        for name, own in (given.languages or {languages.own: Language(given.train, given.validation)}).items():
            found[name] += getattr(own, split)
        found[retained] += given.retain if split == "train" else given.retain_validation
        for table in (*tables[split], as_table(given.parallel if split == "train" else (), languages)):
            for name, sentences in table.items():
                found[name] += sentences
    # A corpus may stand in for the pairs, or hold them too.
    train, validation = ({name: list(dict.fromkeys(own)) for name, own in one.items()} for one in splits.values())
    weights = {name: own.weight for name, own in given.languages.items()}
    each = {name: Language(own, validation.get(name, []), weights.get(name, 1)) for name, own in train.items() if own}
    own, others = each[languages.own], [text for name in each if name != languages.own for text in train[name]]
    texts = replace(
        given, train=own.train, validation=own.validation, retain=others, retain_validation=(), languages=each
    )
    source = languages.side(request.source, languages.own)
    return replace(request, source=source, texts=texts, retain_share=0.0, languages=languages)
