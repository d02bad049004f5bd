"""What every recipe starts from: the model with its backbone frozen, adapted by LoRA or trained in full."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from statistics import median

import torch
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import language_part, vocabulary_names
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.surgery import write_trained
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.model.blocks import blocks_of
from tokengraft.pipeline.model.loading import load_model, use_fast_matmul
from tokengraft.pipeline.system.files import Json, write_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.teacher import Teacher, TeacherCache
from tokengraft.pipeline.train.distributed import Ranks, whole
from tokengraft.pipeline.train.engine import Batches, Phase
from tokengraft.pipeline.train.spec import LOSSES, TRAINING, TrainingSpec
from tokengraft.pipeline.train.student import Embedder, Loss, ParamGroup
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.shared import check_same_vocabulary

_FULL_RATE = 5e-5
# LoRA's change is a product, so each factor's rate goes with the root of the weights' spread. That of SmolLM2 is nine
# times Granite's. The steps' noise adds up, so a long run's rate is lower.
_LORA_RATE, _LORA_STEPS, _SAMPLED_ROWS = 3e-3, 64, 16


class TrainingContext:
    def __init__(self, spec: TrainingSpec, ranks: Ranks) -> None:
        self.spec, self.settings, self.ranks, self.runtime = spec, spec.settings, ranks, ranks.runtime
        self.pair, self.folder = spec.tokenizer_pair(), spec.earlier or spec.start
        if spec.earlier:
            check_same_vocabulary(self.pair.target, load_vocabulary(spec.earlier), "train.from")
        set_seed(spec.seed)
        self._layout, self._source_layout = read_layout(self.folder), read_layout(spec.source)
        self._stored_dtype = self.stored().input.dtype
        self.model = self._load()
        self._backbone: list[nn.Parameter] = [part for part in self.model.parameters() if part.requires_grad]

    def stored(self) -> Embeddings:
        """Those that training starts from, mapped from their file. What is read stays in memory while they do."""
        return self._layout.stored_rows()

    def source_stored(self) -> Embeddings:
        return self._source_layout.stored_rows()

    @cached_property
    def teacher_cache(self) -> TeacherCache | None:
        return TeacherCache(self.spec.teacher_cache) if self.spec.teacher_cache else None

    def source_teacher(self, is_live: bool = True) -> Teacher:
        """Where it `is_live`, the source reads with the student's own blocks, unless those are no longer its own."""
        shares = self.settings.body != "full" and not self.spec.earlier
        copy = cache(lambda: load_model(self.spec.source, self.runtime, spread=False))
        if is_live and not shares:
            copy()  # now, so that batches are fitted to the memory that it leaves

        @contextmanager
        def backbone() -> Iterator[PreTrainedModel]:
            with _without_lora(self.model), self.runtime.autocast():
                yield self.model if shares else copy()

        # Ranks that share the blocks must all make the same passes, so none may skip one because of what it finds.
        cached = None if is_live and shares and self.ranks.shards else self.teacher_cache
        return Teacher(self.model, self.pair.source, self.source_stored(), backbone, cached)

    def main_phase(self, embedder: Embedder, batches: Batches, losses: list[Loss], length: int) -> Phase:
        """The one that spends `train.tokens`. The backbone joins it if it is trained."""
        settings, groups = self.settings, embedder.groups(self.settings.learning_rate)
        windows = self.spec.windows_in_budget(length)
        steps = max(_LORA_STEPS, windows / (settings.batch_size * settings.accumulation))
        lora_rate = _LORA_RATE * self._spread**0.5 * (_LORA_STEPS / steps) ** 0.25
        rate = settings.body_learning_rate or (lora_rate if settings.body == "lora" else _FULL_RATE)
        for kind in dict.fromkeys(map(type, self._backbone)):  # sharded weights cannot share a group with whole ones
            alike = [part for part in self._backbone if type(part) is kind]
            groups.append(ParamGroup(alike, rate, start=settings.body_start or 0))
        return Phase(TRAINING, groups, batches, losses, windows, settings.batch_size, settings.accumulation)

    def write(self, fold_into: Callable[[Embeddings], None], losses: Json) -> None:
        """The trained model and its loss log. Every rank calls this. `fold_into` changes the embeddings in place."""
        spec, is_first = self.spec, self.ranks.is_first
        if spec.keep_model:
            changed = _changed_weights(self.model, self.settings.body, is_first, self._stored_dtype)
            if is_first:
                fold_into(stored := self.stored())  # mapped, so only the pages that change are copied
                write_trained(self.folder, stored, spec.out, changed, add=self.settings.body == "lora")
        if is_first:
            write_json(spec.out / LOSSES, losses)

    def _load(self) -> PreTrainedModel:
        runtime, shards = self.runtime, self.ranks.shards
        dtype = torch.float32 if self.settings.body == "full" else runtime.dtype
        # In its stored dtype a model is only a map of its files. So no rank ever holds more than a block of it whole.
        loaded = Runtime(torch.device("cpu"), self._stored_dtype) if shards else Runtime(runtime.device, dtype)
        model = load_model(self.folder, loaded, spread=False)
        prepare_backbone(model, self.settings)
        adapted = [layer.base_layer.weight for layer in model.modules() if hasattr(layer, "lora_A")]
        self._spread = median([float(weight[:_SAMPLED_ROWS].float().std()) for weight in adapted] or [0.0])
        cast = partial(_cast_weights, stored=loaded.dtype, dtype=dtype)
        if shards:
            self.ranks.shard(model, cast)
            use_fast_matmul(model)
        else:
            cast(model)
        return model.to(runtime.device)


def prepare_backbone(model: PreTrainedModel, settings: TrainSettings) -> None:
    """Marks the weights to train as requiring gradients."""
    if settings.gradient_checkpointing:
        # Not transformers' own switch, which works only in training mode and so would bring dropout with it.
        for block in blocks_of(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    chosen = nn.ModuleList([blocks_of(model)[i] for i in settings.blocks]) if settings.blocks else None
    if settings.body == "lora":
        halves = nn.ModuleList([model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [])
        _add_lora(model, chosen or halves or blocks_of(model), settings.lora_rank)
    elif settings.body == "full":
        names = vocabulary_names(model)
        fixed = {part for name, part in model.named_parameters(remove_duplicate=False) if name in names}
        for part in set((chosen or language_part(model)).parameters()) - fixed:
            part.requires_grad_()


def _cast_weights(module: nn.Module, stored: torch.dtype, dtype: torch.dtype) -> None:
    """Those that are trained go to fp32. Those that transformers kept wider than they are stored stay so."""
    for part in module.parameters():
        if not isinstance(part, DTensor) and (part.requires_grad or part.dtype == stored):
            part.data = part.data.to(torch.float32 if part.requires_grad else dtype)


def _add_lora(model: PreTrainedModel, blocks: nn.Module, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    inside = set(blocks.modules())
    # A state-space mixer's kernels read these layers' weights directly, so an adapter on them would do nothing.
    fused = {
        layer
        for mixer in inside
        if hasattr(mixer, "A_log") and hasattr(mixer, "D")
        for name, layer in mixer.named_children()
        if name in ("out_proj", "dt_proj")
    }
    layers = {
        name: module
        for name, module in model.named_modules()
        if module in inside and module not in fused and type(module) in (nn.Linear, Conv1D)
    }
    transposed = any(isinstance(module, Conv1D) for module in layers.values())
    inject_adapter_in_model(
        LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers), fan_in_fan_out=transposed), model
    )
    model.eval()


@contextmanager
def _without_lora(model: PreTrainedModel) -> Iterator[None]:
    """Not by peft's own switch, which changes what has gradients."""
    scalings = [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]
    for scaling in scalings:
        scaling["default"] = 0
    try:
        yield
    finally:
        for scaling in scalings:
            scaling["default"] = 1


@torch.no_grad()
def _changed_weights(model: PreTrainedModel, kind: str, keep: bool, stored: torch.dtype) -> dict[str, Tensor]:
    """By their names in the stock model. Every rank calls this, and one `keep`s the result.

    For LoRA they are what to add to the stored weights, which may be more exact than those in memory.
    """
    changed: dict[str, Tensor] = {}
    if kind == "full":
        inside = set(language_part(model).parameters())
        for name, part in model.named_parameters():
            if part not in inside:
                continue
            gathered = whole(part.detach())
            changed |= {name: gathered.to("cpu", stored if part.ndim > 1 else None)} if keep else {}
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            down, up = (whole(part["default"].weight) for part in (layer.lora_A, layer.lora_B))
            if keep:
                change = (up @ down).T if layer.fan_in_fan_out else up @ down
                changed[f"{name}.weight"] = change.to("cpu", layer.base_layer.weight.dtype)
    return changed
