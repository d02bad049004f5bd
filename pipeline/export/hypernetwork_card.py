"""The card of a hypernetwork."""

from pathlib import Path

from tokengraft.pipeline.config.hypernetwork import WORDS
from tokengraft.pipeline.corpus.sample import FEWEST_HOLDERS
from tokengraft.pipeline.export.card import card_frame, source_name
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.train.spec import plain_score

_USE = """```sh
tokengraft run --model MODEL --set tokenizer.mode=adopt --set tokenizer.from=TOKENIZER \\
    --set init.method=hypernetwork --set init.hypernetwork=THIS_FOLDER --set train.tokens=0
```

```python
from tokengraft.pipeline import DynamicTokenizer

batch = DynamicTokenizer.load("THIS_FOLDER")(texts, saving=0.2)
```"""


def write_hypernetwork_card(config: Json, facts: Json, out: Path) -> None:
    header, origin, terms = card_frame(facts, {"library_name": "tokengraft"}, out)
    scores = list(map(plain_score, config["validation"]))
    if config["kind"] in LANGUAGE_MODELS:
        measure = "bits per byte under a tokenizer that training never used"
        words = f" `{WORDS}` lists the words and phrases that {FEWEST_HOLDERS} or more of the corpus's documents hold."
    else:
        measure, words = "the divergence from the source's outputs with pairs merged", ""
    sections = [
        header,
        f"# A hypernetwork for {source_name(facts).rpartition('/')[2]}",
        f"It gives the rows of any token for {origin} and its fine-tunes.{words}",
        f"## Use\n\n{_USE}",
        f"## Training\n\nWith tokengraft, on {config['trained_tokens']:,} tokens. On validation text, {measure} went "
        f"from {scores[0]:.3f} to {min(scores):.3f}.",
        f"## Licence\n\n{terms}",
    ]
    (out / "README.md").write_text("\n\n".join(sections) + "\n", "utf-8")
