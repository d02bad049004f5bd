"""A PEFT adapter of the source, made to fit the result. Only its vocabulary tensors change."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import input_tables, skeleton, vocabulary_names
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, weighted_rows
from tokengraft.pipeline.checkpoint.layout import read_header, read_layout
from tokengraft.pipeline.checkpoint.surgery import write_trained
from tokengraft.pipeline.hub.repository import INDEX, SINGLE_FILE, listed_files
from tokengraft.pipeline.model.loading import load_model
from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import load_vocabulary, read_vocabulary
from tokengraft.pipeline.vocab.shared import pieces_in
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_MERGE = "merge it into the source with merge_and_unload, save that with its tokenizer, and export it with --sibling"
_TRAINED_NORM_RATIO = 10


def write_adapter(adapter: Path, source: Path, source_weights: Callable[[], Path], result: Path, out: Path) -> Json:
    """`source` holds the source's tokenizer and config. The files in `out` are to lie beside the result's."""
    config, tensors = _read(adapter)
    _check_fits(adapter, source, tensors)
    layout, vocabulary = read_layout(result), load_vocabulary(source)
    _check_tokenizer(adapter, vocabulary)
    if config.get("trainable_token_indices") or config.get("peft_type") == "TRAINABLE_TOKENS":
        raise InputError(f"{adapter} trains single tokens, which cannot be carried over; {_MERGE}.")
    if config.get("ensure_weight_tying") and not layout.tied:
        raise InputError(f"{adapter} needs a tied LM head, and the result's is untied; {_MERGE}.")
    embeddings, size = layout.stored_rows(), len(skeleton(source).get_input_embeddings().weight)
    pieces = pieces_in(vocabulary, load_vocabulary(result))
    pieces = pieces.keep(pieces.sources < size)
    # A token's embedding changes as all of its pieces' do, and its logit as its first piece's.
    blends = {"input": pieces.normalized(), "head": pieces.first(1)}
    modules = {name.rpartition(".")[0] for name in vocabulary_names(layout.model)}
    tables, carried = input_tables(layout.model), []

    def mixed(side: str, values: Tensor) -> Tensor:
        # Added tokens take the first spare embeddings, which then change far more than decay changes the last.
        spare = values[len(vocabulary) :].float()
        if side == "input" and len(spare) and spare[0].norm() > _TRAINED_NORM_RATIO * spare[-1].norm():
            raise InputError(f"{adapter} has trained a token that it added in the source's spare embeddings; {_MERGE}.")
        blended = weighted_rows(blends[side], values)
        return torch.cat([blended, blended.new_zeros(len(embeddings) - len(blended), *blended.shape[1:])])

    for name, values in tensors.items():
        owners = [module for module in modules if module and name.startswith(f"{_PREFIX}{module}.")]
        if not owners or size not in values.shape:
            continue
        side = "input" if (owner := max(owners, key=len)) in tables else "head"
        part = name.removeprefix(f"{_PREFIX}{owner}.").removeprefix("base_layer.").removeprefix("modules_to_save.")
        if part in ("weight", "bias"):  # saved whole, so only its difference from the source's is the adapter's
            before = read_layout(source_weights()).stored_rows()
            kind = "bias" if part == "bias" else side
            blend = "input" if layout.tied and part == "weight" else side
            changed = getattr(embeddings, kind).float() + mixed(blend, values.float() - getattr(before, kind).float())
        elif part == "lora_embedding_A" and not config.get("use_dora"):
            changed = mixed(side, values.T).T
        elif part.startswith("lora_B.") and not config.get("use_dora"):
            changed = mixed(side, values)
        else:
            raise InputError(
                f"{name} in {adapter} depends on token ids in a way that cannot be carried over; {_MERGE}."
            )
        tensors[name] = changed.to(values.dtype)
        carried.append(name)
    save_file({name: part.contiguous() for name, part in tensors.items()}, out / _WEIGHTS, {"format": "pt"})
    write_json(out / _CONFIG, _without_paths(config) | {"base_model_name_or_path": ".", "revision": None})
    if not (result / INDEX).exists():  # vLLM would take every safetensors file in the folder for the model's
        metadata = {"total_size": sum(path.stat().st_size for path in listed_files(result))}
        write_json(out / INDEX, {"metadata": metadata, "weight_map": dict.fromkeys(layout.stored, SINGLE_FILE)})
    return {"tensors": len(tensors), "carried_through_pieces": carried}


def write_merged(carried: Path, result: Path) -> Path:
    """A folder inside `carried`, which `write_adapter` filled: the result with that adapter in its weights."""
    from peft import PeftConfig, PeftModel

    if PeftConfig.from_pretrained(str(carried)).is_prompt_learning:
        raise InputError("export names vllm, which cannot serve a learned prompt; drop vllm from export.")
    stored, out = read_layout(result).stored_rows(), carried / "merged"
    model = load_model(result, Runtime(torch.device("cpu"), stored.input.dtype))
    if stored.tied and (head := model.get_output_embeddings()) is not None:  # an adapter may change just one of them
        head.weight = torch.nn.Parameter(head.weight.clone(), False)
    model = PeftModel.from_pretrained(model, carried, torch_device="cpu").merge_and_unload()
    merged = Embeddings.of(model)
    if merged.head.equal(merged.input):
        merged = replace(merged, head=merged.input)
    write_trained(result, merged, out, model.state_dict())
    return out


def _without_paths(config: Json) -> Json:
    """Some ways to initialize an adapter note the files that they read."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else None if key.endswith("_file") else value
        for key, value in config.items()
    }


def _read(adapter: Path) -> tuple[Json, dict[str, Tensor]]:
    weights = [path for name in (_WEIGHTS, "adapter_model.bin") if (path := adapter / name).is_file()]
    if not (weights and (config := read_json(adapter / _CONFIG))):
        raise InputError(f"{adapter} lacks {_CONFIG} or {_WEIGHTS}; name a folder that PEFT's save_pretrained wrote.")
    return config, {name: part.load().clone() for name, part in read_header(weights[0]).items()}


def _check_tokenizer(adapter: Path, source: Vocabulary) -> None:
    """A token with a spare embedding, or one that renames a reserved token, changes no tensor's shape."""
    own = read_vocabulary(adapter).tokenizer.get_vocab() if (adapter / "tokenizer.json").exists() else {}
    own |= read_json(adapter / "added_tokens.json")
    if added := sorted(own.items() - source.tokenizer.get_vocab().items(), key=lambda token: token[1]):
        raise InputError(f"{adapter} has tokens that the source lacks, such as {added[0][0]}; {_MERGE}.")


def _check_fits(adapter: Path, source: Path, tensors: dict[str, Tensor]) -> None:
    """Against the tensors that PEFT would give the source under this adapter's config."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict

    model = skeleton(source)
    size, vocabulary = len(model.get_input_embeddings().weight), vocabulary_names(model)
    shapes = {_PREFIX + name: part.shape for name, part in model.state_dict().items()}
    try:
        config = PeftConfig.from_pretrained(str(adapter))
        config.base_model_name_or_path = None
        if config.is_prompt_learning:
            return
        adapted = get_peft_model(model, config, low_cpu_mem_usage=True)
        shapes |= {
            name: part.shape for name, part in get_peft_model_state_dict(adapted, save_embedding_layers=False).items()
        }
    except Exception as error:  # each method validates in a way of its own
        raise InputError(
            f"{adapter} is no adapter of the run's source ({first_line(error)}); name one that is."
        ) from error
    for name, values in tensors.items():
        plain = name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")
        if values.shape == shapes.get(name, shapes.get(plain)):
            continue
        if plain.removeprefix(_PREFIX) in vocabulary and len(values) != size:
            raise InputError(f"{adapter} has {len(values)} tokens where the source has {size}; {_MERGE}.")
        raise InputError(
            f"{adapter} is no adapter of the run's source, which has no {name} of shape "
            f"{tuple(values.shape)}; name one that is."
        )
