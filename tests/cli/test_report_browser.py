import re

import browser
import numpy as np
import pytest
import running
import tiny
from large_table import large_usage
from running import invoke_json

from tokengraft.tasks.report import pages
from tokengraft.tasks.report.tokens import labels_of, token_table
from tokengraft.tasks.runs.records import find_records
from tokengraft.tasks.store.artifacts import Store

pytestmark = pytest.mark.skipif(not browser.CHROMIUM, reason="needs chromium on PATH")

MARKUP = ["</script>", "<img src=x onerror=window.ran=1>", '"><script>window.ran=1</script>', "<!--", "{{7*7}}"]
NAME = "<img src=x onerror=window.ran=1>#?"
GRAMMAR = [MARKUP, ["مرحبا بالعالم", "नमस्ते क्षत्रिय", "שלום עולם"], ["\u202eevil", "\x1b[31m", "a\n\tb", "👩‍🚀"]]


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser.chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def awkward(tmp_path_factory, source_folder, english):
    """The outputs of a run whose name, language, text and tokens are markup, controls and many scripts."""
    folder = tmp_path_factory.mktemp("awkward")
    texts = tiny.documents(GRAMMAR, sentences=4)
    corpus, adopted = running.write_jsonl(folder / "text.jsonl", texts), tiny.byte_level([*texts, *english], 420)
    adopted.add_tokens(MARKUP)
    tokenizer = {"mode": "adopt", "from": str(tiny.save(folder / "adopted", adopted))}
    settings = {"language": "</title>\u202e", "tokenizer": tokenizer, "init": {"method": "retok"}}
    file = running.write_yaml(folder / "w.yaml", running.tiny_workflow(source_folder, corpus) | settings)
    for name in (NAME, "twin"):
        invoke_json("run", file, "--name", name, "--outputs", folder / "outputs")
    invoke_json("compare", NAME, "twin", "--report", "--outputs", folder / "outputs")
    return folder / "outputs"


def both_pages(outputs):
    return outputs / "runs" / NAME / "report.html", *(outputs / "reports").iterdir()


def test_text_stays_text_even_without_the_content_policy(tab, awkward):
    for page in reversed(both_pages(awkward)):
        unguarded = page.with_name("unguarded.html")
        text, removed = re.subn(r"<meta http-equiv.*", "", page.read_text("utf-8"))
        assert removed == 1 and not re.search("[\x1b\u202e]", text)
        unguarded.write_text(text, "utf-8")
        tab.open(unguarded)
        unguarded.unlink()
        assert NAME in tab.evaluate("document.body.innerText")
        assert tab.evaluate("[document.images.length, 'ran' in window]") == [0, False]
    for markup in MARKUP:
        assert markup.replace(" ", "␣") in tab.search(markup)[0][0]
        assert tab.evaluate("[document.images.length, document.scripts.length, 'ran' in window]") == [0, 2, False]
    sentences = tab.evaluate("[...document.querySelectorAll('.cut')].map(side => side.textContent)")
    assert sentences[0::2] == sentences[1::2] and "⟨U+202E⟩evil" in "".join(sentences)


def test_the_table_agrees_with_inspect(tab, awkward):
    tab.open(both_pages(awkward)[0])
    (token,) = invoke_json("inspect", NAME, "--token", "<!--", "--outputs", awkward)["tokens"]
    label, number, _, _, pieces, inputs, _ = tab.search(f"#{token['id']}")[0]
    assert (label, number, pieces) == ("<!--", str(token["id"]), "".join(token["pieces"]))
    assert inputs == "".join(f"{link['token']}{link['value']:.2f}" for link in token["weights"]["input"][:4])
    assert tab.search("CAT")[0][::4] == ["␣cat", "shared with the source"]
    assert tab.search("no such token") == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_pages_load_nothing_fit_a_phone_and_have_legible_charts(tab, awkward, scheme):
    for page in both_pages(awkward):
        tab.open(page, 360, scheme)
        assert len(tab.heard("Network.requestWillBeSent")) == 1 and not tab.heard("Log.entryAdded")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        paper, *inks = tab.evaluate(
            "[getComputedStyle(document.querySelector('figure')).backgroundColor, "
            "...[...document.querySelectorAll('svg text')].map(text => getComputedStyle(text).fill)]"
        )
        assert inks and (luminance(paper) > 0.5) == (scheme == "light")
        for ink in inks:
            dark, light = sorted(map(luminance, (paper, ink)))
            assert (light + 0.05) / (dark + 0.05) >= 4.5
    (link, _) = tab.evaluate("[...document.querySelectorAll('table a')].map(link => link.href)")
    assert link == both_pages(awkward)[0].as_uri()


def luminance(colour):
    return float((np.array(re.findall(r"\d+", colour)[:3], float) / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722])


def test_a_128k_vocabulary_fits_in_10_mb_and_can_be_searched(tab, outputs, monkeypatch):
    (record,) = find_records(Store(outputs), ["first"])
    usage = large_usage(record)
    monkeypatch.setattr(pages, "token_table", lambda _: token_table(usage))
    page = pages.write_run_page(record)
    assert page.stat().st_size < 10_000_000
    tab.open(page)
    last = len(usage.target) - 1
    assert last >= 128_000 and tab.evaluate("found.textContent") == f"15 of {last:,} tokens"
    row = tab.search(usage.target.label(last))[0]
    assert row[1] == str(last)
    assert row[4] == "".join(labels_of(usage.source, usage.alignments["pieces"].row(last)[0]))
    sources, values = usage.alignments["LM head weights"].row(last)
    strongest = np.abs(values).argmax()
    assert row[-1].startswith(f"{labels_of(usage.source, sources)[strongest]}{values[strongest]:.2f}")
