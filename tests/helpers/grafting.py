"""What the checkpoint and export tests share."""

import json

import numpy as np
import torch
from safetensors.torch import load_file

from tokengraft.pipeline.align.signal import TokenizerPair, compute_signal
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.surgery import write_grafted
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def load(folder):
    return load_model(folder, Runtime.choose("cpu", "fp32"))


def transplant(folder, target, out, method="retok", size=None, untie=False):
    """The init stage, from folder to folder."""
    source, settings = load_vocabulary(folder), build_workflow({"model": "tiny", "device": "cpu"}, {})
    links = compute_signal("pieces", TokenizerPair(source, target, settings, CorpusSample())).links
    rows = read_layout(folder).stored_rows()
    graft = Graft(source, target, settings, CorpusSample(), stored_rows=rows, links=links, load_model=None)
    result = graft.mix(links["pieces"], links["pieces"]) if untie else initialize(method, graft)
    write_grafted(folder, source, target, result.rows.padded(size or len(target)), out)
    return result


def renumbered(vocabulary, new_ids):
    """The same tokenizer, in which token `i` has the id `new_ids[i]`."""
    definition, new_ids = json.loads(vocabulary.tokenizer.to_str()), [int(i) for i in new_ids]
    model = definition["model"]
    if model["type"] == "Unigram":
        model["vocab"], model["unk_id"] = [model["vocab"][i] for i in np.argsort(new_ids)], new_ids[model["unk_id"]]
    else:
        model["vocab"] = {name: new_ids[i] for name, i in model["vocab"].items()}
    for token in definition["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    for token in (definition["post_processor"] or {}).get("special_tokens", {}).values():
        token["ids"] = [new_ids[i] for i in token["ids"]]
    roles = {role: vocabulary.names[i] for role, i in vocabulary.roles.items()}
    return Vocabulary(json.dumps(definition), roles, vocabulary.options)


def permutation(size):
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


def stored(folder):
    return {name: part for path in folder.glob("*.safetensors") for name, part in load_file(path).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
