"""The tokenizer that users get is the one that AutoTokenizer gave them for the source."""

import json
import shutil
import subprocess
import sys

import families
import layouts
import pytest
import tiny
from families import CYRILLIC, Stage
from layouts import LAYOUTS, WITH_MERGES
from running import invoke_json, write_yaml
from tokenizers import processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json, write_json
from tokengraft.pipeline.tokenizer import build
from tokengraft.pipeline.tokenizer.fidelity import Unfaithful, check_fidelity
from tokengraft.pipeline.vocab.files import load_vocabulary, read_vocabulary, save_vocabulary

TEXTS = CorpusSample(CYRILLIC[:10], CYRILLIC[50:52])
MODES = {"replace": 300, "extend": 30, "prune": -5}
"""With the change in size that each is asked for."""
QUICK = {"init": {"method": "retok"}, "train": {"tokens": 0}, "eval": {"passages": 2, "samples": 0}}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    stage = Stage(tmp_path_factory)
    for name, save in LAYOUTS.items():
        save(stage.folders.setdefault(name, tmp_path_factory.mktemp(name)))
    return stage


def before_and_after(stage, name, mode, **settings):
    stage(name, TEXTS, mode=mode, vocab_size=len(stage.source(name)) + MODES[mode], **settings)
    return AutoTokenizer.from_pretrained(stage.folders[name]), AutoTokenizer.from_pretrained(stage.out)


def tokens_of(tokenizer, *texts):
    return tokenizer.convert_ids_to_tokens(tokenizer(*texts).input_ids)


@pytest.mark.parametrize("name", WITH_MERGES)
def test_extend_keeps_every_id_and_reads_old_text_as_before(stage, name):
    old, new = before_and_after(stage, name, "extend")
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(len(old) + MODES["extend"]))
    markers = old.get_added_vocab()
    texts = ["the cat", " the cat", *(f"{m}the cat{m} the dog {m}" for m in markers)]
    assert new(texts).data == old(texts).data
    assert new(texts, texts).data == old(texts, texts).data
    for skip in (True, False):
        decoded = [side.batch_decode(old(texts).input_ids, skip_special_tokens=skip) for side in (old, new)]
        assert decoded[0] == decoded[1]


@pytest.mark.parametrize("mode", ["replace", "prune"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_renumbering_keeps_roles_markers_and_settings_and_leaves_no_hole(stage, tmp_path, name, mode):
    old, new = before_and_after(stage, name, mode)
    assert sorted(new.get_vocab().values()) == list(range(len(new)))
    assert old.special_tokens_map.items() <= new.special_tokens_map.items()
    assert set(old.all_special_tokens) <= set(new.all_special_tokens)
    assert old.get_added_vocab().keys() <= new.get_added_vocab().keys()
    for key in ("padding_side", "split_special_tokens", "model_input_names", "chat_template"):
        assert getattr(new, key) == getattr(old, key)
    frames = [[t for t in tokens_of(side, "the", "the") if t in old.all_special_tokens] for side in (old, new)]
    assert frames[0] == frames[1]
    save_vocabulary(load_vocabulary(stage.out), tmp_path)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / file).read_bytes() == (stage.out / file).read_bytes(), "saved again, it differs"


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_adopted_tokenizer_has_the_ids_that_its_users_know(stage, name):
    stage("llama3", TEXTS, adopt=name)
    old, new = (AutoTokenizer.from_pretrained(folder) for folder in (stage.folders[name], stage.out))
    assert new.get_vocab() == old.get_vocab()
    assert new.tokenize("the cat sees") == old.tokenize("the cat sees")


def test_tokens_that_only_the_config_declares_keep_their_ids(stage):
    _, new = before_and_after(stage, "qwen2_vl", "extend")
    assert new("<|image_pad|><think>").input_ids == [new.eos_token_id + 1, new.eos_token_id + 2]


def test_a_pad_token_that_the_class_supplies_still_pads(stage):
    _, new = before_and_after(stage, "pythia", "replace")
    assert new.convert_ids_to_tokens(new(["a", "a b c"], padding=True).input_ids[0])[-1] == "<|padding|>"


@pytest.mark.parametrize("settings", [{}, {"algorithm": "unigram"}, {"algorithm": "wordpiece"}], ids=str)
def test_bert_keeps_its_segments_and_reads_no_space_before_its_mask(stage, settings):
    _, new = before_and_after(stage, "bert", "replace", **settings)
    assert new("a", "b").token_type_ids == [0, 0, 0, 1, 1]
    assert tokens_of(new, "a [MASK]") == ["[CLS]", "a", "[MASK]", "[SEP]"]


@pytest.mark.parametrize(
    ("mode", "settings"),
    [("replace", {}), ("replace", {"supertokens": True}), ("extend", {}), ("extend", {"pretokenizer": "marks"})],
    ids=str,
)
def test_a_prefix_space_comes_once_before_a_text(stage, mode, settings):
    _, new = before_and_after(stage, "prefix_space", mode, **settings)
    assert new.batch_decode(new(["the cat, 12", " the"]).input_ids) == [" the cat, 12", " the"]


def test_a_prefix_space_is_declared_for_transformers_4(stage):
    before_and_after(stage, "prefix_space", "prune")
    assert read_json(stage.out / "tokenizer_config.json")["add_prefix_space"] is True


@pytest.mark.parametrize(
    ("source", "adopted", "expected"),
    [
        ("byte_level", "only_spiece", ["TEXT"]),
        ("llama3", "xlm_roberta", ["<s>", "TEXT"]),
        ("bert", "xlm_roberta", ["<s>", "TEXT", "</s>"]),
    ],
)
def test_adopt_frames_a_prompt_as_the_model_knows_it(stage, source, adopted, expected):
    stage(source, TEXTS, adopt=adopted)
    new = AutoTokenizer.from_pretrained(stage.out)
    place = expected.index("TEXT")
    assert tokens_of(new, "a") == [*expected[:place], *new.tokenize("a"), *expected[place + 1 :]]
    assert ("token_type_ids" in new("a", "a")) == (source == "bert")


def test_adopt_says_when_it_changes_the_frame(stage, caplog):
    stage("byte_level", TEXTS, adopt="only_spiece")
    assert "makes prompts 'TEXT </s>'; the result makes them 'TEXT'" in caplog.text


def test_cuts_that_a_class_would_lose_stay_as_the_model_was_trained(stage):
    tokenizer, roles = families.llama3()
    stage(stage.write(tokenizer, roles | {"tokenizer_class": "GPT2Tokenizer"}), TEXTS, mode="extend", vocab_size=400)
    assert read_json(stage.out / "tokenizer.json")["pre_tokenizer"] == json.loads(tokenizer.to_str())["pre_tokenizer"]


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith("only")])
def test_a_source_is_scored_on_the_ids_that_the_plain_class_gives(stage, name):
    folder, text = stage.folders[name], " the cat sees 12 books.\n\n1. <think> a"
    expected = PreTrainedTokenizerFast.from_pretrained(folder)(text, add_special_tokens=False).input_ids
    assert families.ids_of(read_vocabulary(folder), text) == expected


def test_a_source_that_changed_in_place_is_read_again(stage, tmp_path):
    folder = shutil.copytree(stage.folders["pythia"], tmp_path / "source")
    assert load_vocabulary(folder).options.get("padding_side") is None
    edit(folder / "tokenizer_config.json", padding_side="left")
    assert load_vocabulary(folder).options["padding_side"] == "left"


@pytest.mark.parametrize("declared", [{"pad_token": "<new>"}, {"additional_special_tokens": ["<new>"]}], ids=str)
def test_a_token_declared_by_editing_a_result_is_kept(stage, declared):
    size = len(stage("byte_level", TEXTS, mode="replace", vocab_size=300))
    edit(stage.out / "tokenizer_config.json", **declared)
    assert stage(stage.out, TEXTS, mode="extend", vocab_size=size + 10).names[size] == "<new>"


def test_a_config_with_a_byte_order_mark_is_read(stage, tmp_path):
    config = shutil.copytree(stage.folders["qwen2_vl"], tmp_path / "source") / "tokenizer_config.json"
    config.write_text(config.read_text(), "utf-8-sig")
    assert load_vocabulary(config.parent).names == stage.source("qwen2_vl").names


def test_an_early_tekken_file_gets_the_markers_that_it_leaves_out(tmp_path):
    layouts.only_tekken(lists_markers=False)(tmp_path)
    source = load_vocabulary(tmp_path)
    assert source.names[:5] == ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    assert (source.start, source.end, source.roles["pad"]) == (1, 2, 11)


def test_a_sentencepiece_model_is_read_under_any_name_and_without_remote_code(stage, tmp_path):
    shutil.copy(stage.folders["only_sentencepiece"] / "tokenizer.model", tmp_path / "tokenizer.model.v3")
    remote = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write_json(tmp_path / "tokenizer_config.json", remote)
    assert load_vocabulary(tmp_path).names == stage.source("only_sentencepiece").names


def test_a_damaged_sentencepiece_model_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"tokenizer\.model is no SentencePiece model"):
        load_vocabulary(tmp_path)


def edit(path, **changes):
    write_json(path, read_json(path) | changes)


def ending_with_eos(definition):
    end = next(token["id"] for token in definition["added_tokens"] if token["content"] == tiny.END)
    template = processors.TemplateProcessing(single=f"$A {tiny.END}", special_tokens=[(tiny.END, end)])
    return {"post_processor": json.loads(template.__getstate__())}


def with_prefix_space(definition):
    return {"pre_tokenizer": definition["pre_tokenizer"] | {"add_prefix_space": True}}


def with_ids_swapped(definition):
    vocab = definition["model"]["vocab"]
    return {"model": definition["model"] | {"vocab": vocab | {"a": vocab["b"], "b": vocab["a"]}}}


def without_think(definition):
    return {"added_tokens": [token for token in definition["added_tokens"] if token["content"] != "<think>"]}


def stripping(left):
    return lambda definition: {"added_tokens": [token | {"lstrip": left} for token in definition["added_tokens"]]}


def with_one_segment(definition):
    return json.loads(json.dumps(definition).replace('"type_id": 1', '"type_id": 0'))


@pytest.mark.parametrize(
    ("name", "mode", "damage", "subject"),
    [
        ("pythia", "extend", {"pad_token": None}, "special tokens"),
        ("listed", "prune", {"additional_special_tokens": []}, "listed special tokens"),
        ("listed", "replace", {"padding_side": "right"}, "padding_side"),
        ("listed", "replace", {"chat_template": "{{ messages }}"}, "chat template"),
        ("split", "extend", {"split_special_tokens": False}, "split_special_tokens"),
        ("bert", "prune", {"model_input_names": ["input_ids", "attention_mask"]}, "model_input_names"),
        ("bert", "replace", with_one_segment, "the pair"),
        ("pythia", "extend", stripping(True), "encoding"),
        ("olmo", "replace", ending_with_eos, "encoding"),
        ("pythia", "prune", with_prefix_space, "a space before a text"),
        ("pythia", "extend", with_ids_swapped, "the id of"),
        ("qwen2_vl", "prune", without_think, "added tokens"),
        ("llama", "extend", lambda _: {"decoder": None}, "decoding"),
    ],
)
def test_the_check_finds_a_difference_that_the_mode_does_not_explain(stage, name, mode, damage, subject):
    before_and_after(stage, name, mode)
    if callable(damage):
        edit(stage.out / "tokenizer.json", **damage(read_json(stage.out / "tokenizer.json")))
    else:
        edit(stage.out / "tokenizer_config.json", **damage)
    with pytest.raises(Unfaithful, match=subject):
        check_fidelity(stage.folders[name], None, stage.out, TokenizerSettings(mode=mode))


def test_the_check_finds_an_adopted_tokenizer_that_ends_prompts(stage):
    stage("byte_level", TEXTS, adopt="pythia")
    edit(stage.out / "tokenizer.json", **ending_with_eos(read_json(stage.out / "tokenizer.json")))
    settings = TokenizerSettings.model_validate({"mode": "adopt", "from": "it"})
    with pytest.raises(Unfaithful, match="the tokens around a text"):
        check_fidelity(stage.folders["byte_level"], stage.folders["pythia"], stage.out, settings)


def test_a_difference_fails_the_stage(stage, monkeypatch):
    def save_damaged(vocabulary, folder):
        save_vocabulary(vocabulary, folder)
        edit(folder / "tokenizer_config.json", padding_side="left")

    monkeypatch.setattr(build, "save_vocabulary", save_damaged)
    with pytest.raises(Unfaithful, match="padding_side"):
        stage("byte_level", TEXTS, vocab_size=300)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("split", "llama"),
        pytest.param("qwen2_vl", "qwen2", marks=pytest.mark.slow),
        pytest.param("whisper", "llama", marks=pytest.mark.slow),
        pytest.param("only_sentencepiece", "llama", marks=pytest.mark.slow),
        pytest.param("only_tekken", "mistral", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_an_export_has_the_tokenizer_that_the_source_had(stage, workflow, tmp_path, name, architecture):
    source = shutil.copytree(stage.folders[name], tmp_path / "source")
    tiny.model(AutoTokenizer.from_pretrained(source), architecture).save_pretrained(source)
    old = AutoTokenizer.from_pretrained(source)
    workflow |= QUICK | {"model": str(source), "tokenizer": {"mode": "extend", "vocab_size": len(old) + 30}}
    invoke_json("run", write_yaml(tmp_path / "r.yaml", workflow), "--name", "r", "--outputs", tmp_path / "o")
    invoke_json("export", "r", tmp_path / "out", "--outputs", tmp_path / "o")
    text = " the cat".join(old.get_added_vocab())
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(text).data == old(text).data


@pytest.mark.slow
def test_a_cached_run_does_not_ask_transformers_for_the_source(stage, workflow, tmp_path):
    source = shutil.copytree(stage.folders["only_sentencepiece"], tmp_path / "source")
    tiny.model(AutoTokenizer.from_pretrained(source)).save_pretrained(source)
    workflow |= QUICK | {"model": str(source)}
    workflow["tokenizer"] = {"mode": "adopt", "from": str(stage.folders["only_tekken"])}
    words = ["run", write_yaml(tmp_path / "r.yaml", workflow), "--outputs", tmp_path / "o"]
    invoke_json(*words)
    script = (
        "import sys; from tokengraft.cli.main import app\n"
        "assert not app(sys.argv[1:], standalone_mode=False)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *words], check=True, capture_output=True)


def test_the_check_finds_a_space_that_the_source_never_read(stage):
    stage("bert", vocab_size=400, pretokenizer="marks")
    edit(stage.out / "tokenizer.json", **stripping(False)(read_json(stage.out / "tokenizer.json")))
    with pytest.raises(Unfaithful, match="a space before"):
        check_fidelity(stage.folders["bert"], None, stage.out, TokenizerSettings(mode="replace", pretokenizer="marks"))
