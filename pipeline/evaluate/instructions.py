"""Prompts whose right reply can be checked: instructions and tools for a chat model, and strings to copy."""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import regex

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.chat import EMPTY_TURNS, ChatEncoder, template_markers

_KINDS = ("word", "phrase", "count", "sum", "json")
# The instructions are model-written.
WORDINGS = {
    "en": (
        'Write the word "{word}" and nothing else.',
        "Copy this text exactly: {phrase}",
        "Name {a} animals in a numbered list, with no other text.",
        "What is {a} plus {b}? Give just the number.",
        'Reply with only a JSON object whose key "name" has the value "{word}".',
    ),
    "de": (
        'Schreibe das Wort "{word}" und sonst nichts.',
        "Schreibe diesen Text genau ab: {phrase}",
        "Nenne {a} Tiere in einer nummerierten Liste, ohne weiteren Text.",
        "Was ist {a} plus {b}? Nenne nur die Zahl.",
        'Antworte nur mit einem JSON-Objekt, dessen Schlüssel "name" den Wert "{word}" hat.',
    ),
    "es": (
        'Escribe la palabra "{word}" y nada más.',
        "Copia este texto exactamente: {phrase}",
        "Nombra {a} animales en una lista numerada, sin más texto.",
        "¿Cuánto es {a} más {b}? Da solo el número.",
        'Responde solo con un objeto JSON cuya clave "name" tenga el valor "{word}".',
    ),
    "fr": (
        'Écris le mot "{word}" et rien d\'autre.',
        "Recopie ce texte exactement : {phrase}",
        "Cite {a} animaux dans une liste numérotée, sans autre texte.",
        "Combien font {a} plus {b} ? Donne seulement le nombre.",
        'Réponds uniquement par un objet JSON dont la clé "name" a la valeur "{word}".',
    ),
    "it": (
        'Scrivi la parola "{word}" e nient\'altro.',
        "Copia esattamente questo testo: {phrase}",
        "Nomina {a} animali in un elenco numerato, senza altro testo.",
        "Quanto fa {a} più {b}? Scrivi solo il numero.",
        'Rispondi solo con un oggetto JSON in cui la chiave "name" ha il valore "{word}".',
    ),
    "pt": (
        'Escreva a palavra "{word}" e mais nada.',
        "Copie este texto exatamente: {phrase}",
        "Cite {a} animais em uma lista numerada, sem outro texto.",
        "Quanto é {a} mais {b}? Dê apenas o número.",
        'Responda apenas com um objeto JSON cuja chave "name" tenha o valor "{word}".',
    ),
    "pl": (
        'Napisz słowo "{word}" i nic więcej.',
        "Przepisz dokładnie ten tekst: {phrase}",
        "Wymień {a} zwierzęta na liście numerowanej, bez innego tekstu.",
        "Ile to jest {a} plus {b}? Podaj tylko liczbę.",
        'Odpowiedz tylko obiektem JSON, w którym klucz "name" ma wartość "{word}".',
    ),
    "uk": (
        'Напиши слово "{word}" і більше нічого.',
        "Перепиши цей текст без змін: {phrase}",
        "Назви {a} тварини нумерованим списком, без іншого тексту.",
        "Скільки буде {a} плюс {b}? Напиши лише число.",
        'Дай у відповідь лише об\'єкт JSON, у якому ключ "name" має значення "{word}".',
    ),
    "ru": (
        'Напиши слово "{word}" и больше ничего.',
        "Перепиши этот текст без изменений: {phrase}",
        "Назови {a} вида животных нумерованным списком, без другого текста.",
        "Сколько будет {a} плюс {b}? Напиши только число.",
        'Ответь только объектом JSON, в котором ключ "name" имеет значение "{word}".',
    ),
    "hi": (
        'केवल "{word}" शब्द लिखिए, और कुछ नहीं।',
        "इस पाठ को ज्यों का त्यों लिखिए: {phrase}",
        "क्रमांकित सूची में {a} जानवरों के नाम लिखिए, और कुछ नहीं।",
        "{a} और {b} का योग क्या है? केवल संख्या लिखिए।",
        'केवल एक JSON ऑब्जेक्ट लिखिए जिसकी कुंजी "name" का मान "{word}" हो।',
    ),
    "zh": (
        '只写出"{word}"，不要写别的。',
        "请原样抄写这段文字：{phrase}",
        "用编号列表写出{a}种动物，不要写别的。",
        "{a}加{b}等于多少？只写数字。",
        '只回复一个JSON对象，其中键"name"的值为"{word}"。',
    ),
    "ja": (
        '"{word}"とだけ書いてください。',
        "次の文をそのまま書き写してください：{phrase}",
        "動物を{a}種類、番号付きリストだけで挙げてください。",
        "{a}足す{b}はいくつですか。数字だけで答えてください。",
        'キー"name"の値が"{word}"であるJSONオブジェクトだけを返してください。',
    ),
}
"""In each language, one of each of `_KINDS`."""
ENGLISH_TEXT = [
    "The ferry leaves before sunrise on weekdays",
    "Our neighbour repairs bicycles in his garage",
    "Heavy traffic delayed the morning delivery",
    "She painted the kitchen ceiling last autumn",
    "Several students borrowed the same dictionary",
]
TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The current weather in a city.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    }
]
_CITIES = (
    ("Lisbon", "Nairobi", "Osaka", "Denver"),
    ("Quito", "Tallinn", "Perth", "Accra"),
    ("Hanoi", "Calgary", "Naples", "Muscat"),
    ("Lima", "Bergen", "Dakar", "Busan"),
)
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{4,11}")
_PHRASE = regex.compile(r"(?<!\S)(?:\p{L}[\p{L}\p{M}]{0,13} ){4}\p{L}[\p{L}\p{M}]{2,13}(?![\p{L}\p{M}])")
_PHRASE_CHARACTERS = 16
_COPY = "Original: {}\nCopy:"
# They teach a base model the task.
_COPY_EXAMPLES = "".join(
    f"{_COPY.format(text)} {text}\n" for text in ("Tilda Brennholt", "58,203.17", "queue.pop_left(n)")
)
_COPIES_PER_KIND = 8
_SHORT_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{4,8}")
_CODE = ("{}_{}[{}]", "self.{}.{}({})", "{}/{}-{}.json", "--{}-{}={}")
_IDENTIFIERS = ("index", "buffer", "render", "parse", "width", "token", "server", "cache", "item", "offset")


@dataclass(frozen=True)
class Instruction:
    kind: str
    text: str
    is_followed: Callable[[str], bool]


def instructions(language: str | None, texts: Sequence[str], count: int, seed: int = 0) -> list[Instruction]:
    """They quote `texts`. A language that has no wording gets the English one."""
    wording = WORDINGS.get(re.split("[-_]", (language or "").lower())[0], WORDINGS["en"])
    draw, made = random.Random(seed), []
    words = [word for text in texts for word in _WORD.findall(text)] or ["window"]
    phrases = [phrase for text in texts for phrase in _PHRASE.findall(text)]
    phrases = phrases or [" ".join(text.split())[:_PHRASE_CHARACTERS].strip() for text in texts]
    for kind, sentence in islice(cycle(zip(_KINDS, wording, strict=True)), count):
        word, phrase, a, b = draw.choice(words), draw.choice(phrases), draw.randint(2, 4), draw.randint(5, 14)
        checks: dict[str, Callable[[str], bool]] = {
            "word": partial(_holds, word),
            "phrase": partial(_holds, phrase),
            "count": partial(_lists, a),
            "sum": partial(_holds, str(a + b)),
            "json": partial(_has_object, {"name": word}),
        }
        made.append(Instruction(kind, sentence.format(word=word, phrase=phrase, a=a, b=b), checks[kind]))
    return made


def tool_requests(chat: ChatEncoder, seed: int = 0) -> list[Instruction]:
    """Their replies are judged with the special tokens in them."""
    calls, cities = partial(_calls_tool, _call_markers(chat)), _CITIES[seed % len(_CITIES)]
    return [Instruction("tool", f"What is the weather in {city}?", partial(calls, city)) for city in cities]


def _call_markers(chat: ChatEncoder) -> list[str]:
    """The added tokens that the template writes around a call, by which an engine finds it."""
    call = {"id": "123456789", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Rome"}}}
    asked, answer = EMPTY_TURNS
    with suppress(Exception):  # a template may raise anything
        plain, called = (
            chat.apply_template([asked, turn], tools=TOOLS) for turn in (answer, answer | {"tool_calls": [call]})
        )
        return [one for one in template_markers(chat.vocabulary) if called.count(one) > plain.count(one)]
    return []


def strings_to_copy(texts: Sequence[str], seed: int = 0) -> list[tuple[str, str]]:
    """Each a kind and a string, which new merges cut in a way that the model has never seen.

    Names are spliced from the text's words, so they hold its tokens in a new order.
    """
    draw = random.Random(seed)
    words = [word.lower() for text in texts for word in _SHORT_WORD.findall(text)] or list(_IDENTIFIERS)
    made = []
    for i in range(_COPIES_PER_KIND):
        first, second = draw.choices(words, k=2)
        made += [
            ("numbers", f"{draw.randrange(10**3, 10**8):{',' * (i % 2)}}.{draw.randrange(100)}"),
            ("names", (first[:4] + second[1:]).capitalize()),
            ("code", _CODE[i % len(_CODE)].format(*draw.sample(_IDENTIFIERS, 2), draw.randrange(100))),
        ]
    return made


def copy_prompt(text: str) -> str:
    return _COPY_EXAMPLES + _COPY.format(text)


def _holds(wanted: str, reply: str) -> bool:
    return bool(re.search(rf"(?<![0-9A-Za-z]){re.escape(wanted)}(?![0-9A-Za-z])", reply))


def _lists(count: int, reply: str) -> bool:
    return list(map(int, re.findall(r"(?m)^\s*(\d{1,3})[.)]", reply))) == list(range(1, count + 1))


def _has_object(wanted: Json, reply: str) -> bool:
    return any(wanted.items() <= found.items() for found in _objects(reply))


def _calls_tool(markers: Sequence[str], city: str, reply: str) -> bool:
    is_called = any(found.get("name") == "get_weather" and city in str(found) for found in _objects(reply))
    return is_called and all(marker in reply for marker in markers)


def _objects(reply: str) -> Iterator[Json]:
    for brace in re.finditer("{", reply):
        try:
            yield json.JSONDecoder().raw_decode(reply, brace.start())[0]
        except ValueError:
            continue
