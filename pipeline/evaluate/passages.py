"""The text that every model is scored on, chosen by bytes so that it does not depend on a tokenizer."""

from collections.abc import Sequence

PASSAGE_BYTES = 1000


def opening(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")


def choose_passages(documents: Sequence[str], count: int | str, size: int = PASSAGE_BYTES) -> list[str]:
    """The openings of evenly spaced documents; for `all`, every document whole, in consecutive passages."""
    if isinstance(count, int):
        count = min(count, len(documents))
        return [_first_passage(documents[i * len(documents) // count].strip(), size) for i in range(count)]
    passages = []
    for document in documents:
        rest = document.strip()
        while rest:
            passages.append(_first_passage(rest[: size + 1], size) or rest[: len(rest) - len(rest.lstrip())][:size])
            rest = rest[len(passages[-1]) :]
    return passages


def _first_passage(text: str, size: int) -> str:
    """Cut at a space, if there is one near the end."""
    passage = opening(text, size)
    space = passage.rfind(" ")
    if len(passage) < len(text) and space > 0.9 * len(passage):
        passage = passage[:space]
    return passage.rstrip()


def halves(passage: str) -> tuple[str, str]:
    """Cut before a space, if there is one near the middle."""
    middle = len(passage) // 2
    space = passage.rfind(" ", middle // 2, middle + 1)
    prompt = passage[: space if space > 0 else middle].rstrip()
    return prompt, passage[len(prompt) :]
