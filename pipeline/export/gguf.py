"""The GGUF export, for llama.cpp. The gguf package is optional, so it is imported only once it is known to exist."""

from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.token_ids import stop_ids
from tokengraft.pipeline.export.card import source_licence, source_name, write_card
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer

FILE = "model.gguf"
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ROPE_TYPES = {"llama": ("default", "linear", "llama3")}
_USAGE = """```sh
llama-completion -m model.gguf -p "Your text"
llama-quantize model.gguf model-q8_0.gguf Q8_0
```

Needs a llama.cpp that has the pre-tokenizer `{pretokenizer}`."""


def check_gguf(folder: Path) -> None:
    if find_spec("gguf") is None:
        raise InputError("GGUF export needs the gguf package; install it with `pip install 'tokengraft[gguf]'`.")
    config = skeleton(folder).config
    if config.model_type not in _ARCHITECTURES:
        raise InputError(
            f"GGUF export supports {', '.join(_ARCHITECTURES)} models, not {config.model_type}; export it as hf."
        )
    rope = config.rope_parameters["rope_type"]
    if rope not in _ROPE_TYPES.get(_ARCHITECTURES[config.model_type], ("default", "linear")):
        raise InputError(f"GGUF export does not support this model's {rope} rope scaling; export it as hf.")
    if config.hidden_act != "silu":
        raise InputError(f"llama.cpp would run this model with silu, not its {config.hidden_act}; export it as hf.")


def export_gguf(model_folder: Path, out: Path, facts: Json) -> Json:
    check_gguf(model_folder)
    from gguf import GGUFWriter

    from tokengraft.pipeline.export.gguf_writer import write_gguf

    layout, vocabulary = read_layout(model_folder), load_vocabulary(model_folder)
    layout.check_whole()
    if (pretokenizer := llama_cpp_pretokenizer(vocabulary.definition)) is None:
        raise InputError(
            "llama.cpp has no pre-tokenizer that cuts text as this model's does; "
            "add `export: [gguf]` to the workflow and run it again."
        )
    architecture = _ARCHITECTURES[layout.model.config.model_type]
    out.mkdir()
    with closing(GGUFWriter(out / FILE, architecture)) as writer:
        writer.add_name(source_name(facts).rpartition("/")[2])
        if isinstance(licence := source_licence(facts).get("license"), str):
            writer.add_license(licence)
        dtype = write_gguf(writer, layout, vocabulary, pretokenizer, stop_ids(model_folder))
    write_card(model_folder, out, facts, "gguf", _USAGE.format(pretokenizer=pretokenizer))
    return {"format": "gguf", "architecture": architecture, "dtype": dtype, "llama_cpp_pretokenizer": pretokenizer}
