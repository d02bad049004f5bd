"""Downstream tasks, through EleutherAI's lm-evaluation-harness."""

import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from tokengraft.pipeline.evaluate.metrics import Figures
from tokengraft.pipeline.system.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BOOTSTRAP_DRAWS = 1000
_LOCAL_FORMATS = ("json", "csv", "parquet", "text", "arrow")


def is_task_file(task: str) -> bool:
    return task.endswith((".yaml", ".yml"))


def data_files(task_file: str) -> list[str]:
    """The local files that a task reads, as paths or globs. A task file that is broken has none."""
    try:
        task = yaml.load(Path(task_file).read_bytes(), yaml.BaseLoader)  # it passes over lm-eval's own tags
        files, is_local = task["dataset_kwargs"]["data_files"], task["dataset_path"] in _LOCAL_FORMATS
        folder = task["dataset_kwargs"].get("data_dir", "")
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return []
    folder = "" if folder in ("null", "~") else folder  # this loader leaves every value a string
    splits = files.values() if isinstance(files, dict) else [files]
    names = [name for split in splits for name in (split if isinstance(split, list) else [split])]
    return [str(Path(folder, name)) for name in names if is_local and isinstance(name, str) and "://" not in name]


def check_harness(tasks: list[str]) -> None:
    """Refuse a missing package, file or task, without the many seconds that importing lm-eval takes."""
    if not tasks:
        return
    if (package := find_spec("lm_eval")) is None or package.origin is None:
        raise InputError("eval.tasks needs lm-eval; install it with `pip install 'tokengraft[harness]'`.")
    for task in tasks:
        if is_task_file(task):
            if not Path(task).is_file():
                raise InputError(f"eval.tasks names {task}, which is no file; check the path.")
            if not re.search(r"""\b(task|group)["']?\s*:""", Path(task).read_text("utf-8", "replace")):
                raise InputError(f"eval.tasks names {task}, which defines no task; give it a `task:` key.")
        elif not _is_built_in(task, Path(package.origin).parent / "tasks"):
            raise InputError(f"eval.tasks names {task}, which lm-eval does not have; see `lm-eval ls tasks`.")


def run_harness(
    model: "PreTrainedModel", tokenizer_folder: Path, tasks: list[str], limit: int | None
) -> dict[str, Figures]:
    """Each task's metrics, as `{task: {"acc": 0.5, "acc_stderr": 0.1, "examples": 20}}`."""
    check_harness(tasks)
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    from tokengraft.pipeline.vocab.files import read_vocabulary

    # Not AutoTokenizer, which would give some sources other ids than the rest of the run uses.
    vocabulary = read_vocabulary(tokenizer_folder)
    roles = {f"{role}_token": vocabulary.names[i] for role, i in ({"eos": vocabulary.end} | vocabulary.roles).items()}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(vocabulary.tokenizer.to_str()), **roles)
    manager = TaskManager(include_defaults=not all(map(is_task_file, tasks)))
    try:
        loaded = manager.load(list(tasks))
    except Exception as error:  # from lm-eval, datasets, the Hub or the task's own code
        raise InputError(
            f"lm-eval could not load {', '.join(tasks)} ({first_line(error)}); check eval.tasks and your connection."
        ) from error
    children = {name for names in loaded["group_map"].values() for name in names}
    outcome = simple_evaluate(
        HFLM(model, tokenizer=tokenizer, backend="causal"),
        tasks=[part for name, part in (loaded["groups"] | loaded["tasks"]).items() if name not in children],
        task_manager=manager,
        limit=limit,
        bootstrap_iters=_BOOTSTRAP_DRAWS,
        log_samples=False,
    )
    counts = {task: {"examples": count["effective"]} for task, count in outcome["n-samples"].items()}
    return {task: _metrics(scores) | counts.get(task, {}) for task, scores in outcome["results"].items()}


def _metrics(scores: dict[str, object]) -> Figures:
    """lm-eval names each metric `metric,filter`."""
    return {
        name.removesuffix(",none"): float(value)
        for name, value in scores.items()
        if "," in name and isinstance(value, int | float) and math.isfinite(value)
    }


def _is_built_in(name: str, folder: Path) -> bool:
    paths = [path for path in folder.rglob("*") if path.suffix in (".yaml", "") and path.is_file()]
    word = re.escape(name.encode())
    named = re.compile(rb"""^\W*(?:(?:task|group|tag)["']?:(?:.*[\s"'\[,])?)?%s(?![\w:-])""" % word, re.MULTILINE)
    # Most tasks are in a file of their own name.
    contents = (path.read_bytes() for path in sorted(paths, key=lambda path: path.stem.strip("_") != name))
    return any(name.encode() in content and named.search(content) for content in contents)
