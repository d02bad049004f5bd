"""The transplant for models that are already loaded."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import TokenizerPair, compute_signal
from tokengraft.pipeline.checkpoint.architecture import check_supported, kind_name, move_pad
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, install_rows
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, update_configs
from tokengraft.pipeline.config.catalog import METHODS, needs_of, signals_of
from tokengraft.pipeline.config.workflow import Workflow, embedding_rows
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.corpus.split import hold_out
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, check_read_only
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.adapters.task import task_adapter
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.generate import generate_documents
from tokengraft.pipeline.teacher.surprisal import choose_start
from tokengraft.pipeline.vocab.files import as_vocabulary, save_vocabulary

_ARGUMENTS = {
    "corpus": "texts",
    "donor": "donor",
    "parallel": "parallel",
    "hypernetwork": 'settings={"init.hypernetwork": FOLDER}',
}


def transplant(
    model: PreTrainedModel,
    source_tokenizer: Any,
    target_tokenizer: Any,
    method: str = "fitted",
    texts: Iterable[str] | None = None,
    *,
    retain: Iterable[str] | None = None,
    parallel: Iterable[tuple[str, str]] | None = None,
    donor: PreTrainedModel | None = None,
    settings: Json | None = None,
) -> PreTrainedModel:
    """A copy of `model` that reads `target_tokenizer`'s ids. The model passed in is left as it was.

    A SentenceTransformer or a CrossEncoder comes back as one, with the target tokenizer in it.

    Args:
        texts: documents in the new language or domain.
        retain: replay text, which the model must not forget; by default, text that it generates.
        parallel: pairs of a sentence in a language that the model knows and its translation.
        donor: a model that was trained with the target tokenizer.
        settings: dotted workflow keys, such as `{"init.untie": False}`.
    """
    if not isinstance(model, PreTrainedModel) and hasattr(model, "tokenizer"):
        options: Json = {"retain": retain, "parallel": parallel, "donor": donor, "settings": settings}
        return _around(
            model,
            target_tokenizer,
            lambda inner: transplant(inner, source_tokenizer, target_tokenizer, method, texts, **options),
        )
    workflow = _workflow_for(model, {"init.method": method} | (settings or {}))
    method = workflow.init.method
    documents, pairs = _documents(texts), list(parallel or ())
    needs = needs_of(method, workflow.init.signals)
    given = {
        "corpus": documents,
        "parallel": pairs,
        "donor": donor is not None,
        "hypernetwork": workflow.init.hypernetwork,
    }
    if missing := [_ARGUMENTS[need] for need in needs if need in given and not given[need]]:
        raise InputError(f"Method {method} needs the argument `{missing[0]}`; pass it or choose another.")
    check_supported(model)
    source, target = as_vocabulary(source_tokenizer), as_vocabulary(target_tokenizer)
    if donor is not None and len(donor.get_input_embeddings().weight) < len(target) - len(target.added):
        raise InputError("The donor has fewer rows than the target tokenizer has tokens; pass that tokenizer's model.")
    if workflow.tokenizer.read_only:
        check_read_only(model.config.to_dict(), kind_name(model) == "causal")
        if any(token not in target.index for token in source.index):
            raise InputError(
                "With tokenizer.read_only only the old tokens are generated; pass a tokenizer that keeps them all."
            )
    size = embedding_rows(len(target), workflow.init)
    runtime = Runtime.choose(workflow.device, workflow.precision, model.dtype == torch.bfloat16)

    def load_model() -> PreTrainedModel:
        duplicate = copy.deepcopy(model).to(runtime.device).eval().requires_grad_(False)
        for parameter in duplicate.parameters():  # not the buffers: rotary frequencies must stay in fp32
            parameter.data = parameter.data.to(runtime.dtype)
        return duplicate

    replay, generates = _documents(retain), kind_name(model) == "causal"
    if METHODS[method].reads("start") and generates:
        start = choose_start(load_model(), source, documents or replay)["text"]
        source, target = source.starting_with(start), target.starting_with(start)
    if not replay and METHODS[method].reads("retain") and (workflow.corpus.retain_share or not documents):
        if generates:
            generated = generate_documents(load_model(), source, workflow.generated_tokens, workflow.seed)
            replay = [one if isinstance(one, str) else "\n".join(turn["content"] for turn in one) for one in generated]
        elif not documents:
            raise InputError("This model cannot generate text to stand in for a corpus; pass `texts`.")
    corpus = CorpusSample(*hold_out(documents or replay), *hold_out(replay), pairs)
    encoder = fetch(pin_model(workflow.align.encoder, "align.encoder"), "weights") if "encoder" in needs else None
    pairing = TokenizerPair(source, target, workflow, corpus, encoder)
    links = {
        name: part
        for signal in signals_of(method, workflow.init.signals)
        for name, part in compute_signal(signal, pairing).links.items()
    }
    graft = Graft(
        source,
        target,
        pairing.settings,
        corpus,
        stored_rows=Embeddings.of(model),
        links=links,
        load_model=load_model,
        donor=None if donor is None else Embeddings.of(donor).fitted_to(len(target)),
        as_task=None if kind_name(model) in LANGUAGE_MODELS else task_adapter,
    )
    return _grafted_copy(model, initialize(method, graft).rows.padded(size), TokenIds(source, target))


def _workflow_for(model: PreTrainedModel, settings: Json) -> Workflow:
    device = str(model.device) if model.device.type == "cuda" else model.device.type
    workflow = build_workflow({}, {"model": "in-memory", "device": device} | settings)
    if workflow.init.method not in METHODS:
        raise InputError("Method auto trains and caches its candidates; use tokengraft.tasks.run for it.")
    if workflow.tokenizer.mode != "auto":
        return workflow
    # The tokenizer is given, so there is nothing to choose.
    return workflow.in_mode("extend" if workflow.tokenizer.modes == ["extend"] else "replace")


def _around(wrapper: Any, tokenizer: Any, graft: Callable[[PreTrainedModel], PreTrainedModel]) -> Any:
    """A SentenceTransformer or CrossEncoder is rebuilt from its own files, which carry all of its settings."""
    inner = next((part for part in wrapper.modules() if isinstance(part, PreTrainedModel)), None)
    if inner is None:
        raise InputError(f"This {type(wrapper).__name__} holds no transformer; pass a model that does.")
    grafted, target = graft(inner), as_vocabulary(tokenizer)
    target.options |= {key: getattr(wrapper.tokenizer, key) for key in ("model_max_length", "model_input_names")}
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        wrapper.save_pretrained(scratch, create_model_card=False)
        grafted.save_pretrained(scratch)
        save_vocabulary(target, Path(scratch))
        return type(wrapper)(scratch, device=str(inner.device))


def _documents(texts: Iterable[str] | None) -> list[str]:
    if isinstance(texts, str):
        raise InputError("Text must be a list of documents, not one string; wrap it in a list.")
    return [text for text in (() if texts is None else texts) if text.strip()]


def _grafted_copy(model: PreTrainedModel, embeddings: Embeddings, ids: TokenIds) -> PreTrainedModel:
    result = copy.deepcopy(model)
    install_rows(result, embeddings)
    update_configs(result, ids, embeddings)
    move_pad(result, ids.target.roles.get("pad"))
    return result
