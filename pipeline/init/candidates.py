"""Which initializers a workflow runs, given the inputs that it has."""

from tokengraft.pipeline.config.catalog import METHODS, needs_of
from tokengraft.pipeline.config.init import InitSettings
from tokengraft.pipeline.system.errors import InputError

_MENDS = {
    "corpus": "text in the new language; give --corpus",
    "parallel": "parallel text; set corpus.parallel",
    "donor": "a donor; adopt the tokenizer of a causal model with weights (tokenizer.from), with init.use_donor on",
    "hypernetwork": "one; train it with `tokengraft hypernetwork` and set init.hypernetwork to its folder",
}
_BASELINES = ("random", "mean")


def methods_to_run(settings: InitSettings, present: set[str]) -> list[str]:
    """The chosen method; for `auto`, its candidates, or else every method that applies but the baselines."""

    def lacking(method: str) -> list[str]:
        return [need for need in _MENDS if need in needs_of(method, settings.signals) and need not in present]

    if settings.method == "auto" and not settings.candidates:
        return [method for method in METHODS if method not in _BASELINES and not lacking(method)]
    named = list(dict.fromkeys(settings.candidates)) if settings.method == "auto" else [settings.method]
    for method in named:
        if needs := lacking(method):
            raise InputError(f"Method {method} needs {_MENDS[needs[0]]}, or choose another method.")
    return named
