"""The token table's data, packed in columns for tokens.js, which draws only the rows in view."""

import base64
import zlib

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.links import Links
from tokengraft.tasks.report.labels import labels_of
from tokengraft.tasks.report.remaining_loss import token_bits
from tokengraft.tasks.report.token_usage import TokenUsage

_COLUMNS = (
    "pieces",
    "neighbours",
    "cooccurrence",
    "usage",
    "translations",
    "containers",
    "input weights",
    "head weights",
)
_MOST_LINKS = 4
_BUDGET_BYTES = 9_000_000
_BYTES_PER_LINK = 5.4  # packed and in base64, when ids and values are as good as random
_BYTES_PER_PIECE = 3.4
_HUNDREDTHS = 100


def token_table(usage: TokenUsage) -> Json:
    target, source = usage.target, usage.source
    links = {name: usage.links[name] for name in _COLUMNS if name in usage.links}
    links = {title: part.keep(usage.is_new[part.targets]) for title, part in links.items()}
    links = {title: part for title, part in links.items() if len(part.sources)}
    counts, bits = token_bits(usage)
    columns = {
        "labels": _pack_lines(labels_of(target, range(len(target)))),
        "sourceLabels": _pack_lines(labels_of(source, range(len(source))) if source and links else []),
        "isNew": _pack_numbers(usage.is_new),
        "frequency": _pack_numbers(usage.frequencies),
        "bits": _pack_numbers(np.where(counts, np.rint(_HUNDREDTHS * bits / np.maximum(counts, 1)), -1)),
    }
    most = _links_per_row(links, _BUDGET_BYTES - sum(map(len, columns.values())))
    return {
        "data": columns | {"links": [_pack_links(part, None if t == "pieces" else most) for t, part in links.items()]},
        "titles": [name.replace("cooccurrence", "co-occurrence") for name in links],
        "most_links": most,
        "new_tokens": int(usage.is_new.sum()),
        "is_scored": bool(counts.any()),
    }


def _links_per_row(links: dict[str, Links], room: float) -> int:
    """As many as the page has room for."""
    room -= _BYTES_PER_PIECE * len(links["pieces"].sources) if "pieces" in links else 0
    counts = [part.counts for title, part in links.items() if title != "pieces"]
    for most in range(_MOST_LINKS, 1, -1):
        if _BYTES_PER_LINK * sum(np.minimum(own, most).sum() for own in counts) <= room:
            return most
    return 1


def _pack_links(links: Links, most: int | None) -> Json:
    """The strongest of each row, or with no limit all of them in their order and without values."""
    packed = {}
    if most:
        strength = np.abs(links.values).astype(np.float64)
        # One key that keeps rows apart sorts many times faster than two.
        order = np.argsort(links.targets - strength / (2 * strength.max() or 1), kind="stable")
        links = Links(links.offsets, links.sources[order], links.values[order], links.source_size).first(most)
        packed["values"] = _pack_numbers(np.rint(_HUNDREDTHS * links.values))
    return packed | {"counts": _pack_numbers(links.counts), "sources": _pack_numbers(links.sources)}


def _pack_numbers(numbers: np.ndarray) -> str:
    """As int32: every first byte, then every second, and so on, which compresses far better."""
    return _pack(numbers.astype("<i4").view(np.uint8).reshape(-1, 4).T.tobytes())


def _pack_lines(lines: list[str]) -> str:
    return _pack("\n".join(lines).encode())


def _pack(raw: bytes) -> str:
    return base64.b64encode(zlib.compress(raw, 4)).decode()
