"""Making one artifact: under its lock, in a work folder that is published when whole, or records the failure."""

import logging
import shutil
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata

from tokengraft.pipeline.system.errors import InputError, Unavailable
from tokengraft.pipeline.system.json_files import Json, write_json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.system.progress import listener
from tokengraft.tasks.error_messages import explain, is_system_fault
from tokengraft.tasks.inputs import check_unchanged
from tokengraft.tasks.monitor import monitor
from tokengraft.tasks.plan import Plan
from tokengraft.tasks.step import Job, Step
from tokengraft.tasks.store import LOG, REPORT, WorkFolder

log = logging.getLogger(__name__)

_OWN_MODELS = ("init", "probe", "train", "hypernetwork")
"""The other steps share theirs."""
_LIBRARIES = ("tokengraft", "torch", "transformers", "tokenizers", "datasets", "accelerate", "numpy")


def build_step(plan: Plan, step: Step, run: str, invocation: str) -> None:
    """The manifest names the run and the invocation that asked, so that each can tell what it found cached."""
    key = plan.key(step)
    assert key, "the scheduler runs parents first"
    work = plan.store.work_folder(key)
    with plan.store.locks.hold(work.lock, lambda: listener.get()("waiting for another run", 0, 1)):
        if plan.artifact(step):
            return
        plan.store.free_work(work)
        try:
            work.failure.unlink(missing_ok=True)
            manifest = _make(plan, step, work, run)
            plan.store.publish(key, manifest | {"built_by": {"run": run, "invocation": invocation}})
        except BaseException as error:
            shutil.rmtree(work.out, ignore_errors=True)  # first, since the disk may be full
            with suppress(OSError):
                write_json(work.failure, describe_failure(error, step) | {"left": work.left(plan.store.hashes)})
            raise
        finally:
            give_back_memory(cycles=step.kind in _OWN_MODELS)


def describe_failure(error: BaseException, step: Step) -> Json:
    return {
        "error": explain(error, step.kind),
        "bad_input": isinstance(error, InputError) and not (isinstance(error, Unavailable) or is_system_fault(error)),
        "interrupted": isinstance(error, KeyboardInterrupt),
        "time": time.time(),
    }


def job_for(plan: Plan, step: Step, work: WorkFolder, run: str) -> Job:
    parents = {alias: found.folder for alias, need in step.parents.items() if (found := plan.artifact(need.step))}
    return Job(plan.inputs, parents, work.out, work.checkpoints, plan.store.runs / run)


def _make(plan: Plan, step: Step, work: WorkFolder, run: str) -> Json:
    shutil.rmtree(work.out, ignore_errors=True)
    work.out.mkdir()
    with monitor(work.log) as observed:
        log.info("%s began, with %s", step.name, step.settings)
        try:
            report = step.build(job_for(plan, step, work, run))
        except BaseException:
            log.exception("%s stopped", step.name)
            raise
        log.info("%s is done", step.name)
    check_unchanged(plan.inputs, plan.store.hashes, step.inputs)
    write_json(work.out / REPORT, report)
    shutil.copyfile(work.log, work.out / LOG)
    return {
        "stage": step.stage,
        "ingredients": plan.ingredients(step),
        "notes": observed.notes,
        "seconds": observed.seconds,
        "peak_memory_bytes": observed.peak_memory_bytes,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "libraries": _library_versions(),
    }


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        if name in sys.modules:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
    return versions
