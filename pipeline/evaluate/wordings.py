"""The instructions in each language. They are model-written."""

_KINDS = ("word", "phrase", "count", "sum", "json")
_SENTENCES = {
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
WORDINGS = {language: dict(zip(_KINDS, sentences, strict=True)) for language, sentences in _SENTENCES.items()}
