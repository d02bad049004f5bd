"""Running an initializer, and what follows every one of them."""

import logging
from dataclasses import replace
from importlib import import_module

from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.init.overrides import apply_overrides, override_links
from tokengraft.pipeline.init.read_only import silent_row, with_silent_head

log = logging.getLogger(__name__)


def initialize(method: str, graft: Graft) -> Initialized:
    rowless = max(0, len(graft.source) - len(graft.stored_rows))
    untrained = int(graft.under_trained.sum()) - rowless
    if rowless:
        log.warning("%d source tokens have no embedding row; nothing is taken from them.", rowless)
    overrides = override_links(graft)
    silent = silent_row(graft) if graft.settings.read_only else None  # first, while no other rows take memory
    result: Initialized = import_module(f"tokengraft.pipeline.init.methods.{method}").initialize(graft)
    if graft.as_task and graft.stored_rows.tied:  # it has no head, or one that its architecture cannot untie
        result = replace(result, rows=replace(result.rows, head=result.rows.input))
    if len(overrides.sources):
        result = apply_overrides(result, graft, overrides)
    if silent is not None:
        result = with_silent_head(result, graft, silent)
    # A NaN or infinity shows in the extremes, which take no memory to find.
    if not all(extreme.isfinite() for part in result.rows.tensors() for extreme in part.aminmax()):
        raise FloatingPointError(f"{method} gave rows that are not finite; check the source's weights.")
    report = {
        "method": method,
        "shared_tokens": int(graft.copied.sum()),
        "new_tokens": int((~graft.copied).sum()),
        "untrained_source_rows": untrained,
        "source_tokens_without_rows": rowless,
        "tied": result.rows.tied,
        "vocabulary_parameters": {
            "source": sum(part.numel() for part in graft.stored_rows.tensors()),
            "result": sum(part.numel() for part in result.rows.tensors()),
            "cost_of_untying": result.rows.head.numel() if graft.stored_rows.tied and not result.rows.tied else 0,
        },
    }
    return replace(result, report=report | result.report)
