"""A byte-level BPE tokenizer as GGUF metadata."""

from typing import Any

from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def add_vocabulary(writer: Any, vocabulary: Vocabulary, pretokenizer: str, rows: int, stops: list[int]) -> None:
    """llama.cpp wants a token for every row, so padding rows get unused ones."""
    from gguf import TokenType

    def kind(i: int) -> int:
        if i >= len(vocabulary) or not vocabulary.names[i]:
            return TokenType.UNUSED
        if vocabulary.special[i]:
            return TokenType.CONTROL
        return TokenType.USER_DEFINED if i in vocabulary.added else TokenType.NORMAL

    kinds = [kind(i) for i in range(rows)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pretokenizer)
    writer.add_token_list([f"[PAD{i}]" if kinds[i] == TokenType.UNUSED else vocabulary.names[i] for i in range(rows)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in vocabulary.definition["model"]["merges"]])

    framed = vocabulary.tokenizer.encode("a")
    opens, closes = bool(framed.special_tokens_mask[0]), bool(framed.special_tokens_mask[-1])
    # Always named: llama.cpp's own default for both is token 11.
    writer.add_bos_token_id(framed.ids[0] if opens else vocabulary.start)
    writer.add_eos_token_id(vocabulary.end)
    writer.add_add_bos_token(opens)
    writer.add_add_eos_token(closes)
    for role, add in (("unk", writer.add_unk_token_id), ("pad", writer.add_pad_token_id)):
        if role in vocabulary.roles:
            add(vocabulary.roles[role])
    # The format has room for two more tokens that end a generation.
    others = [i for i in stops if i != vocabulary.end]
    for i, add in zip(others, (writer.add_eot_token_id, writer.add_eom_token_id), strict=False):
        add(i)
    if template := vocabulary.options.get("chat_template"):
        writer.add_chat_template(template)
