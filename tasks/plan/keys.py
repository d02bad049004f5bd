"""From a run's steps to their keys and artifacts."""

from functools import cache, cached_property
from typing import cast

from tokengraft.pipeline.config.workflow import stages_until
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.loss_limit import near_miss
from tokengraft.tasks.steps import corpus, evaluate, init, tokenizer, train, validation
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.store.artifacts import Artifact, Ingredients, Store, key_for
from tokengraft.tasks.store.ownership import digest

FORECAST = "forecast"
"""As an `until`: only as far as that step."""


class Plan:
    """Keys are lazy: a step has one only once its parents' artifacts exist."""

    def __init__(self, inputs: Inputs, store: Store, generations: dict[str, str]) -> None:
        """`generations` holds a mark for each forced step, by its recipe."""
        self.inputs, self.store, self.generations = inputs, store, generations
        self.recipe = cache(self._recipe)
        self._found: dict[str, Artifact] = {}
        self.text = text = corpus.corpus_steps(inputs)
        self.finals, self.forecast = self._ends(text)
        is_settled = self.forecast and (inputs.keeps_mode or (not inputs.is_auto and self.result("tokenizer")))
        if self.forecast and is_settled and not self.artifact(self.forecast):
            self.forecast = None  # it would come too late to tell anybody anything
        self.steps: dict[str, Step] = {}
        """Parents come first."""
        for step in filter(None, [text.corpus, self.forecast, *self.finals.values()]):
            self._add(step)

    def _ends(self, text: corpus.TextSteps) -> tuple[dict[str, Step], Step | None]:
        return _final_steps(self.inputs, text), tokenizer.forecast_step(self.inputs, text)

    def given(self, inputs: Inputs) -> "Plan":
        return Plan(inputs, self.store, self.generations)

    def _add(self, step: Step) -> None:
        if step.name not in self.steps:
            for parent in step.parents.values():
                self._add(parent.step)
            self.steps[step.name] = step

    @property
    def is_decided(self) -> bool:
        """False while the mode only stands in for what `auto` will choose. What depends on it then has no key."""
        if self.inputs.keeps_mode or not (self.inputs.is_auto and self.forecast):
            return True
        found = self.artifact(self.forecast)
        return bool(found and found.report["best"] == self.inputs.workflow.tokenizer.mode)

    @property
    def validation(self) -> Step | None:
        return self.steps.get("validation")

    @property
    def is_budget_due(self) -> bool:
        """Whether the run has yet to choose it, and has the tokenizer to choose it for."""
        return self.inputs.workflow.train.budget is None and self.result("tokenizer") is not None

    def awaits_budget(self, step: Step) -> bool:
        return self.inputs.workflow.train.budget is None and step.kind in train.BUDGETED

    def shrinking(self) -> Json | None:
        """The validation's ruling, if that is for a smaller vocabulary."""
        found = self.artifact(self.validation) if self.validation else None
        return ruling if found and (ruling := found.report)["next_scale"] else None

    def doubling(self) -> str | None:
        """Why the model is to be trained again on twice the budget, if it is. That comes before any shrinking."""
        if not (self.validation and self.inputs.may_double):
            return None
        found, trained = self.artifact(self.validation), self.artifact(self.finals["train"])
        if not (found and trained and trained.report["more_would_help"]):
            return None
        loss, training = found.report, trained.report
        return near_miss(loss["loss"], loss["error"], loss["limit"], training["budget"], training["late_gain"])

    def _is_on_trial(self, step: Step) -> bool:
        """A model is the run's only once its validation has let it stand."""
        if not (step is self.finals["train"] and self.validation):
            return False
        return not self.artifact(self.validation) or bool(self.doubling() or self.shrinking())

    def steps_of(self, stage: str) -> list[Step]:
        return [step for step in self.steps.values() if step.stage == stage]

    def goals(self, until: str | None) -> list[Step]:
        if until == FORECAST:
            return [*(parent.step for parent in self.forecast.parents.values()), self.forecast] if self.forecast else []
        return [step for stage in stages_until(until) for step in self.steps_of(stage)]

    def _recipe(self, step: Step) -> str:
        return digest([step.ingredients, {alias: self.identity(parent.step) for alias, parent in step.parents.items()}])

    def identity(self, step: Step) -> str:
        """Known before anything is built, and the same in every run that would share the step's artifact."""
        return self.recipe(step) + self.generations.get(self.recipe(step), "")

    @cached_property
    def identities(self) -> set[str]:
        return set(map(self.identity, self.steps.values()))

    def ingredients(self, step: Step) -> Ingredients | None:
        if (step is self.finals.get("tokenizer") and not self.is_decided) or self.awaits_budget(step):
            return None
        parents = {}
        for alias, parent in step.parents.items():
            if not (artifact := self.artifact(parent.step)):
                return None
            parents[alias] = artifact.content(parent.files)
        return cast(Ingredients, step.ingredients | {"parents": parents})

    def key(self, step: Step) -> str | None:
        if not (ingredients := self.ingredients(step)):
            return None
        return key_for(ingredients) + self.generations.get(self.recipe(step), "")

    def artifact(self, step: Step) -> Artifact | None:
        if step.name not in self._found and (key := self.key(step)) and (found := self.store.find(key)):
            self._found[step.name] = found
        return self._found.get(step.name)

    def result(self, stage: str) -> Artifact | None:
        return None if self._is_on_trial(step := self.finals[stage]) else self.artifact(step)

    def built(self) -> dict[str, Artifact]:
        """By step."""
        steps = {name: step for name, step in self.steps.items() if not self._is_on_trial(step)}
        return {name: found for name, step in steps.items() if (found := self.artifact(step))}

    def unbuilt(self, until: str | None) -> list[Step]:
        return [step for step in self.goals(until) if not self.artifact(step)]

    def forget(self) -> None:
        self._found.clear()


def _final_steps(inputs: Inputs, text: corpus.TextSteps) -> dict[str, Step]:
    """The step whose artifact is each stage's folder."""
    target = tokenizer.tokenizer_step(inputs, text)
    plain, text = text, tokenizer.with_contexts(inputs, text, target)
    signals = init.signal_steps(inputs, text, target)
    tokens = train.tokens_step(inputs, text, target, "init" if inputs.workflow.init.method == "auto" else "train")
    initialized = init.init_step(inputs, text, target, signals, tokens)
    trained = (
        train.train_step(inputs, text, target, initialized, tokens) if inputs.workflow.train.tokens else initialized
    )
    validated = validation.validation_step(inputs, text, target, trained)
    return {
        "corpus": text.corpus,
        "tokenizer": target,
        "align": init.align_step(signals),
        "init": initialized,
        "train": trained,
        "eval": evaluate.evaluate_step(inputs, plain, target, initialized, trained, validated),
    }
