"""The GGUF export, for llama.cpp. The gguf package is optional, so it is imported only once it is known to exist."""

import logging
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.token_ids import stop_ids
from tokengraft.pipeline.export.card import source_licence, source_name, write_card
from tokengraft.pipeline.export.gguf_architectures import architecture_of
from tokengraft.pipeline.export.hf import ignored_head
from tokengraft.pipeline.export.ollama import write_modelfile
from tokengraft.pipeline.hub.model_config import folder_kind
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer

log = logging.getLogger(__name__)

FILE = "model.gguf"
_USAGE = """```sh
llama-completion -m model.gguf -p "Your text"
{quantize}```

Needs a llama.cpp that has the pre-tokenizer `{pretokenizer}`."""
_QUANTIZE = "llama-quantize model.gguf model-q8_0.gguf Q8_0\n"


def check_gguf(folder: Path) -> str:
    """Returns llama.cpp's name for the architecture."""
    if find_spec("gguf") is None:
        raise InputError("GGUF export needs the gguf package; install it with `pip install 'tokengraft[gguf]'`.")
    architecture = architecture_of(skeleton(folder).config.get_text_config())
    if folder_kind(folder) != "causal":
        raise InputError("GGUF export supports only models that write text; export this one as hf.")
    if ignored_head(folder):
        raise InputError(
            f"llama.cpp has no place for a {architecture} model's separate head; run again from a tied source, "
            "which stays tied, or export it as hf."
        )
    return architecture


def export_gguf(model_folder: Path, out: Path, facts: Json, quantize: str | None = None) -> Json:
    architecture = check_gguf(model_folder)
    from gguf import GGUFWriter

    from tokengraft.pipeline.export.gguf_writer import write_gguf

    layout, vocabulary, stops = read_layout(model_folder), load_vocabulary(model_folder), stop_ids(model_folder)
    layout.check_whole()
    if (pretokenizer := llama_cpp_pretokenizer(vocabulary.definition)) is None:
        raise InputError(
            "llama.cpp has no pre-tokenizer that cuts text as this model's does; "
            "add `export: [gguf]` to the workflow and run it again."
        )
    if layout.model.config.get_text_config() is not layout.model.config:
        log.warning("The GGUF file holds only this model's text part.")
    out.mkdir()
    with closing(GGUFWriter(out / FILE, architecture)) as writer:
        writer.add_name(source_name(facts).rpartition("/")[2])
        if isinstance(licence := source_licence(facts).get("license"), str):
            writer.add_license(licence)
        dtype = write_gguf(writer, layout, vocabulary, pretokenizer, stops, quantize and quantize.upper())
    needs = write_modelfile(vocabulary, stops, out / FILE, architecture, pretokenizer)
    usage = _USAGE.format(pretokenizer=pretokenizer, quantize="" if quantize else _QUANTIZE)
    write_card(model_folder, out, facts, "gguf", f"{usage} {needs}".strip())
    return {"format": "gguf", "architecture": architecture, "dtype": dtype, "llama_cpp_pretokenizer": pretokenizer}
