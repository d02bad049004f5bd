"""Growing a vocabulary by merges. `replace` starts from an alphabet, `extend` from the source's tokens."""

from collections.abc import Sequence

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.editing import with_tokens
from tokengraft.pipeline.tokenizer.merges import Merges, Rule, learn_merges
from tokengraft.pipeline.tokenizer.mixture import Mixture, size_in_bytes
from tokengraft.pipeline.tokenizer.pretokenizers import within_words
from tokengraft.pipeline.tokenizer.sizing import FEWEST_EXAMPLES, MOST_NEW_TOKENS, ModelCost, merge_curve
from tokengraft.pipeline.tokenizer.words import Spelled, count_words, spell, spell_lots
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def grow(base: Vocabulary, mixture: Mixture, size: int, longest_number: int | None = None) -> Vocabulary:
    """To `size` tokens, or as near as the text has pairs for."""
    if size <= len(base):
        return base
    words, rule = spelled_words(base, mixture), merge_rule(base, longest_number)
    return with_merges(base, learn_merges(words, mixture, base.tokens, size - len(base), rule))


def grow_to_spell(base: Vocabulary, texts: Sequence[str]) -> Vocabulary:
    """Until each word of these texts, which the user listed, is one token."""
    model = base.definition["model"]
    groups = [spell(model, words) for words in (count_words(word_cutter(base), texts), {}, {})]
    return with_merges(base, learn_merges(groups, Mixture([texts]), base.tokens, len(groups[0].ids), merge_rule(base)))


def grow_to_knee(
    base: Vocabulary, mixture: Mixture, cost: ModelCost, longest_number: int | None = None, enough: float = 0
) -> tuple[Vocabulary, Json]:
    """The vocabulary of the automatic size, and the curve that it was read from. See `learn_merges` for `enough`."""
    # A little past the last size that could be chosen, so that the curve shows what is given up.
    words, rule = spelled_words(base, mixture), merge_rule(base, longest_number)
    merges = learn_merges(words, mixture, base.tokens, MOST_NEW_TOKENS, rule, FEWEST_EXAMPLES // 2, enough=enough)
    curve = merge_curve(len(base), merges, size_in_bytes(mixture.held_out), cost)
    return with_merges(base, merges.first(curve["chosen"] - len(base))), curve


def word_cutter(base: Vocabulary) -> Json:
    """The tokenizer.json whose pre-tokens bound the merges."""
    if base.family in ("SentencePiece BPE", "Unigram") and not base.spelling.byte_level:
        return base.definition | {"pre_tokenizer": within_words(base)}
    return base.definition


def spelled_words(base: Vocabulary, mixture: Mixture) -> list[Spelled]:
    cutter, model = word_cutter(base), base.definition["model"]
    learned_from = [spell_lots(cutter, model, lots) for lots in mixture.lots()]
    return [*learned_from, spell(model, count_words(cutter, mixture.held_out))]


def merge_rule(base: Vocabulary, longest_number: int | None = None) -> Rule:
    # A fallback byte's name is not its text, so a merge of it would spell nothing.
    barred = {i for i, name in enumerate(base.names) if base.special[i] or base.spelling.is_fallback(name)}
    taken = {*base.tokens, *(base.spelling.to_bytes(base.names[i]) for i in base.added)}

    def allows(left: int, right: int, token: bytes) -> bool:
        if longest_number and sum(map(str.isdigit, token.decode(errors="ignore"))) > longest_number:
            return False
        return left not in barred and right not in barred and token not in taken

    return allows


def with_merges(base: Vocabulary, merges: Merges) -> Vocabulary:
    return with_tokens(base, [base.spelling.to_name(token) for token in merges.tokens], merges.pairs)
