"""What the figures of generation are called, wherever they are shown."""

ROWS = [
    (title, f"generation.{key}", form)
    for title, key, form in (
        ("bytes per written token", "bytes_per_token", ".2f"),
        ("… that the tokenizer allows", "allowed_bytes_per_token", ".2f"),
        ("written tokens that are new", "new_token_share", ".0%"),
        ("written text that repeats", "repetition", ".0%"),
        ("texts with broken UTF-8", "broken_utf8", ".0%"),
        ("texts that leave the language", "drift", ".0%"),
        ("the source's bits per written byte", "source_bits_per_byte", ".3f"),
        ("numbers copied", "copied_numbers", ".0%"),
        ("names copied", "copied_names", ".0%"),
        ("code copied", "copied_code", ".0%"),
        ("replies that stop, in English", "chat.old.stopped", ".0%"),
        ("… in the corpus's language", "chat.new.stopped", ".0%"),
        ("instructions followed, in English", "chat.old.followed", ".0%"),
        ("… in the corpus's language", "chat.new.followed", ".0%"),
        ("JSON as asked", "json", ".0%"),
        ("tool calls that parse", "tool_calls", ".0%"),
    )
]
"""Each a title, the dotted key under a model's scores, and a format."""
