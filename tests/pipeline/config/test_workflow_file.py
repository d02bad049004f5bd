"""What people type in a workflow means what they meant, and a mistake gets its line."""

import copy
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tokengraft.pipeline.config.workflow_file import build_workflow, parse_yaml, read_workflow_file
from tokengraft.pipeline.system.errors import InputError

TYPED = "model: m\nlanguage: українська\ncorpus:\n  train:\n    - a.txt\n  max_mb: 5\nseed: 3\n"


def built(text, overrides=None):
    return build_workflow(parse_yaml(f"model: m\n{text}", "w.yaml"), overrides or {})


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        *(("language", word, word) for word in ("no", "on", "007", "1.10", "2024", "1e3", "2024-01-01", "12:30")),
        *(("train.tokens", word, 16384) for word in ("16_384", "16,384", "16 384", "16Ki", "'16384'", "16384.0")),
        *(("train.learning_rate", word, 0.001) for word in ("1e-3", "1E-03", ".001", "0,001", "0.1%")),
        *(("corpus.skip_broken", word, True) for word in ("yes", "On", "TRUE")),
        ("corpus.skip_broken", "off", False),
        ("train.tokens", "1.5M", 1_500_000),
        ("train.tokens", "1e6", 1_000_000),
        ("tokenizer.vocab_size", "16k", 16_000),
        ("tokenizer.mode", "Replace", "replace"),
        ("seed", "010", 10),
        ("seed", "", 0),
        ("train.clip", "None", None),
        ("corpus.max_mb", "1.5 GB", 1500),
        ("corpus.train", "2024", ["2024"]),
        ("corpus.train", "[no, 1.10]", ["no", "1.10"]),
        ("corpus.train", "“a b.txt”", ["a b.txt"]),
        ("corpus.train", r'"C:\Users\new\text"', [r"C:\Users\new\text"]),
        ("corpus.train", r'["data\new.txt", "a\\b.txt"]', [r"data\new.txt", r"a\b.txt"]),
        ("export", "hf, GGUF", ["hf", "gguf"]),
    ],
)
def test_values_mean_what_was_meant(key, typed, meant):
    assert built(f"{key}: {typed}").select(key) == {key: meant}
    assert built("", {key: parse_yaml(typed, "--set")}).select(key) == {key: meant}


@pytest.mark.parametrize(
    "saved",
    [
        TYPED.encode("utf-8-sig"),
        TYPED.replace("\n", "\r\n").encode("utf-16"),
        TYPED.encode("utf-16-le"),
        TYPED.replace("  ", "\t").replace(": ", ":\t").encode(),
        TYPED.replace("  max", "\tmax").encode(),
        TYPED.replace(" ", "\u00a0").encode(),
        f"---\n{TYPED}---\n".encode(),
        f"```yaml\n{TYPED}```\n".encode(),
        json.dumps(yaml.safe_load(TYPED), indent="\t").encode(),
    ],
)
def test_however_the_file_was_saved(tmp_path, saved):
    (tmp_path / "w.yaml").write_bytes(saved)
    assert build_workflow(read_workflow_file(tmp_path / "w.yaml"), {}) == build_workflow(yaml.safe_load(TYPED), {})


def test_dotted_keys_shorthands_and_merges_combine():
    workflow = built(
        "corpus.languages.de: de.txt\n"
        "corpus:\n  parallel: p.tsv\n  languages:\n    no: &n {train: no.txt, weight: 2}\n    sv: {<<: *n, weight: 4}\n"
        'init.overrides: {"a.b": "x\\n"}\neval:\n',
        {"corpus.languages.de.weight": 3, "corpus.parallel.source": "fr", "init.overrides.c.d": "y"},
    )
    languages = {name: (language.train, language.weight) for name, language in workflow.corpus.languages.items()}
    assert languages == {"de": (["de.txt"], 3), "no": (["no.txt"], 2), "sv": (["no.txt"], 4)}
    assert (workflow.corpus.parallel.path, workflow.corpus.parallel.source) == ("p.tsv", "fr")
    assert workflow.init.overrides == {"a.b": "x\n", "c.d": "y"}
    assert built("corpus: {dataset: a/b}").corpus.train[0].dataset == "a/b"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "tokenizer:\n  vocab-size: 5",
            r"tokenizer\.vocab-size \(w\.yaml, line 3\); did you mean tokenizer\.vocab_size",
        ),
        ("\nvocab_size: 5", r"line 3\); did you mean tokenizer\.vocab_size\?"),
        ("trian.tokens: 5", r"line 2\); did you mean train\.tokens\?"),
        ("train.lr: 5", r"did you mean train\.learning_rate"),
        ("corpus:\n  train:\n  - dataset: a\n    splt: b", r"line 5\); did you mean corpus\.train\.split\?"),
        ("corpus.languages:\n  de: {train: a, wieght: 1}", r"line 3\); did you mean corpus\.languages\.de\.weight\?"),
        ("train:\n  tokens: lots", r"train\.tokens \(w\.yaml, line 3\) is 'lots', but it should be a valid integer\."),
        ("train.tokens: true", r"train\.tokens .* should be a valid integer"),
        ("train.tokens: 32.000", "write it without the point"),
        ("eval.passages: some", "should be a valid integer, or be 'all'"),
        ("train: 5", r"it is a section; give it keys such as train\.tokens"),
        ("seed: 1\nseed: 2", "line 3 .*seed is given twice"),
        ("train: {tokens: 1}\ntrain.tokens: 2", r"line 3\) is given twice"),
        ("corpus.encoding: klingon", "there is no encoding 'klingon'"),
        ("corpus: {train: a, languages: {de: b}}", r"move corpus\.train to"),
        ("language: 'uk\nseed: 1", "line 2 is not valid YAML"),
        ("language: !!python/object/apply:os.getcwd []", "is not read"),
        ("language: " + "[" * 5000, "nested more than 32 deep"),
        ("language: &a [*a]", "an alias holds itself"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
            "expands to more than 100,000 values",
        ),
        ("#" * 1_000_000, "too large for a workflow"),
    ],
    ids=lambda value: value[:25],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        built(text)


def test_lines_survive_edits_and_are_not_blamed_for_overrides():
    content = copy.deepcopy(parse_yaml("matrix: {}\nsed: 1\ntrain: {tokens: 5}", "w.yaml"))
    content.pop("matrix")
    content["model"] = "m"
    with pytest.raises(InputError, match=r"sed \(w\.yaml, line 2\)"):
        build_workflow(content, {})
    del content["sed"]
    with pytest.raises(InputError, match=r"^train\.tokens is -1"):
        build_workflow(content, {"train.tokens": -1})
    assert content["train"] == {"tokens": 5}


@pytest.mark.parametrize("key", ["corpus.train", "corpus.train.dataset", "tokenizer.from", "seed", "train", "nonsense"])
@pytest.mark.parametrize("secret", ["https://me:s3cret@example.invalid/a", "https://example.invalid/a?key=s3cret"])
def test_credentials_are_refused_without_being_shown(key, secret):
    with pytest.raises(InputError) as refusal:
        built(f"{key}: {secret}")
    assert "s3cret" not in str(refusal.value) and refusal.value.__cause__ is None


names = st.text(st.sampled_from("01.eEx_-:+~ nony\\\"'#ї\t"), min_size=1, max_size=8)


@given(names, st.lists(names, max_size=3), st.integers(0, 10**13), st.floats(1e-12, 1e20), st.booleans())
def test_a_stored_workflow_reads_back_the_same(language, paths, tokens, rate, unicode):
    keys = {"language": language, "corpus.train": paths, "train.tokens": tokens, "train.learning_rate": rate}
    workflow = build_workflow({"model": "m"}, keys)
    stored = yaml.safe_dump(workflow.model_dump(mode="json"), allow_unicode=unicode)
    assert build_workflow(parse_yaml(stored.encode(), "w.yaml"), {}) == workflow


keys = st.sampled_from(["corpus", "train", "corpus.train", "languages", "corpus.parallel", "dataset", "seed", "1", "."])
values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), names),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(keys, values, max_size=3), st.dictionaries(keys, values, max_size=2), names, st.integers(0, 60))
def test_any_workflow_is_built_or_refused_in_one_line(content, overrides, noise, place):
    text = yaml.safe_dump(content)
    for variant in (text, text[:place] + noise + text[place:]):
        try:
            assert built(variant, overrides).model.startswith("m")
        except InputError as error:
            assert "\n" not in str(error) and str(error).endswith((".", "?"))
