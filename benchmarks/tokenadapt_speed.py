"""tokenadapt from cold, against only embedding the same strings in alphabetical batches of 16, as its authors do.

python benchmarks/tokenadapt_speed.py BENCH [--language de] [--every 10]
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from tokengraft.pipeline.align.signal import Pairing, compute_signal
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.config.catalog import signals_of
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.vocab.files import load_vocabulary

BATCH = 16


def run_tokenadapt(pairing: Pairing, model: Path) -> float:
    """Seconds to load the encoder, embed both vocabularies, search, and make the rows."""
    start = time.perf_counter()
    signals = [compute_signal(name, pairing) for name in signals_of("tokenadapt")]
    graft = Graft(
        pairing.source,
        pairing.target,
        pairing.workflow,
        stored_rows=read_layout(model).stored_rows(),
        links={name: links for signal in signals for name, links in signal.links.items()},
        load_model=lambda: load_model(model, pairing.runtime),
    )
    initialize("tokenadapt", graft)
    return time.perf_counter() - start


@torch.inference_mode()
def run_baseline(pairing: Pairing, strings: list[str], every: int) -> float:
    """Seconds to load the encoder and embed the strings, scaled up from every `every`th batch."""
    start, runtime = time.perf_counter(), pairing.runtime
    tokenizer = AutoTokenizer.from_pretrained(pairing.encoder)
    encoder = AutoModel.from_pretrained(pairing.encoder, dtype=runtime.dtype).to(runtime.device).eval()
    loading = time.perf_counter() - start
    batches = [strings[i : i + BATCH] for i in range(0, len(strings), BATCH)]
    sample = batches[every // 2 :: every]
    start = time.perf_counter()
    for batch in sample:
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(runtime.device)
        sums = (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        torch.nn.functional.normalize(sums, dim=1).cpu()
    return loading + (time.perf_counter() - start) * len(batches) / len(sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bench", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--language", default="de")
    parser.add_argument("--every", type=int, default=10, help="time one baseline batch in this many")
    arguments = parser.parse_args()
    workflow = build_workflow({"model": arguments.model}, {})
    model = fetch(pin_model(arguments.model, "--model"), "weights")
    encoder = fetch(pin_model(workflow.align.encoder, "align.encoder"), "weights")
    source, target = load_vocabulary(model), load_vocabulary(arguments.bench / "tokenizers" / arguments.language)
    pairing = Pairing(source, target, workflow, encoder=encoder)

    ours = run_tokenadapt(pairing, model)
    new = [text for text, is_new in zip(target.texts, pairing.new, strict=True) if is_new]
    strings = sorted({text for text in (*source.texts, *new) if text})
    baseline = run_baseline(pairing, strings, arguments.every)
    figures = {
        "strings": len(strings),
        "precision": str(pairing.runtime.dtype),
        "threads": torch.get_num_threads(),
        "tokenadapt_seconds": round(ours, 1),
        "baseline_seconds": round(baseline, 1),
        "baseline_timed_on": f"1 batch in {arguments.every}",
        "times_faster": round(baseline / ours, 2),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
