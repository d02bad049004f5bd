"""How tokalign's alignment score and bits per byte change with the size of the corpus.

python benchmarks/tokalign_corpus_size.py BENCH [--language de] [--megabytes 0.5 2 8]

Prints a Markdown table. Bits per byte are those of BENCH/../tools/referee.py on the test passages.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tokengraft.pipeline.align.cooccurrence import learn_space, map_spaces
from tokengraft.pipeline.align.signal import Pairing
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.surgery import write_grafted
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.corpus.split import hold_out
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.links import Links

ASSIGNMENTS = ("nearest", "one_to_one")


def bits_per_byte(pairing: Pairing, links: dict[str, Links], model: Path, arguments: argparse.Namespace) -> float:
    graft = Graft(
        pairing.source,
        pairing.target,
        pairing.workflow,
        stored_rows=read_layout(model).stored_rows(),
        links=links,
        load_model=lambda: load_model(model, pairing.runtime),
    )
    referee = arguments.bench.resolve().parent / "tools" / "referee.py"
    test = arguments.bench / "corpora" / arguments.language / "test.jsonl"
    with tempfile.TemporaryDirectory() as folder:
        write_grafted(model, pairing.source, pairing.target, initialize("tokalign", graft).rows, Path(folder))
        command = [sys.executable, referee, folder, test, "--quick", "--passages", str(arguments.passages)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["bits_per_byte"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bench", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--language", default="de")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[0.5, 2, 8])
    parser.add_argument("--passages", type=int, default=24)
    arguments = parser.parse_args()
    model = fetch(pin_model(arguments.model, "--model"), "weights")
    source, target = load_vocabulary(model), load_vocabulary(arguments.bench / "tokenizers" / arguments.language)
    with (arguments.bench / "corpora" / arguments.language / "train.jsonl").open(encoding="utf-8") as lines:
        train, validation = hold_out([json.loads(line)["text"] for line in lines], seed=0)
    sizes = np.cumsum([len(text.encode()) for text in train]) / 1e6

    columns = [f"{figure}, `{name}`" for name in ASSIGNMENTS for figure in ("BLEU-1", "bits per byte")]
    print("| corpus, MB | new tokens with a vector |", " | ".join(columns), "|\n" + "|---" * 6 + "|")
    for megabytes in arguments.megabytes:
        count = max(1, int(np.searchsorted(sizes, megabytes)))
        texts = CorpusSample(train[:count], validation)
        choices = ({"align.cooccurrence.assignment": name} for name in ASSIGNMENTS)
        pairings = [Pairing(source, target, build_workflow({"model": arguments.model}, c), texts) for c in choices]
        spaces = [learn_space(pairings[0], vocabulary, texts.train) for vocabulary in (source, target)]
        cells = [f"{sizes[count - 1]:.1f}", f"{pairings[0].new[spaces[1].tokens].sum() / pairings[0].new.sum():.0%}"]
        for pairing in pairings:
            signal = map_spaces(pairing, *spaces)
            cells += [f"{signal.report['bleu_1']:.3f}", f"{bits_per_byte(pairing, signal.links, model, arguments):.3f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
