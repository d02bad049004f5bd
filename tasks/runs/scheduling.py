"""Handing the steps of one or many runs to Luigi as one graph, and with several workers, each step to a process."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import luigi
import luigi.interface
import luigi.rpc
import luigi.scheduler
import luigi.worker
import psutil

from tokengraft.pipeline.system.errors import InputError, redact
from tokengraft.pipeline.system.files import write_json
from tokengraft.pipeline.system.hardware import (
    PARENT_VARIABLE,
    configure_libraries,
    die_with_parent,
    usable_cores,
    visible_gpus,
)
from tokengraft.tasks.runs.building import build_step, describe_failure
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.runs.states import Invocation, step_failure
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.store.artifacts import Store
from tokengraft.tasks.store.ownership import is_held

_WAIT_SECONDS = 1.0
_STOP_SECONDS = 60
_GPU_POLL_SECONDS = 0.1
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


def schedule(runs: list[Run], invocation: Invocation, until: str | None) -> None:
    """Until each run is done or has failed. Luigi's own verdict is never trusted."""
    logging.getLogger("luigi-interface").addHandler(logging.NullHandler())
    with _stoppable():
        while tasks := [
            BuildStep.of(run, step, invocation, runs)
            for run in runs
            if not _has_just_failed(run, invocation)
            for step in run.plan.unbuilt(until)
        ]:
            _submit(tasks, invocation)
            if not invocation.scheduler:
                break
            # A central scheduler lets go of a worker whose remaining tasks are running elsewhere.
            time.sleep(_WAIT_SECONDS)


class BuildStep(luigi.Task):
    """Its identity is the step's recipe, so runs that share a step share the task."""

    task_namespace = "tokengraft"
    kind = luigi.Parameter()
    identity = luigi.Parameter()
    # Luigi reuses an instance whose parameters are equal; these keep each run's instances apart.
    asked_by = luigi.Parameter(significant=False)

    owner_run: Run
    step: Step
    invocation: Invocation
    runs: list[Run]
    """All that the invocation has work for."""

    @classmethod
    def of(cls, run: Run, step: Step, invocation: Invocation, runs: list[Run]) -> "BuildStep":
        asked_by = f"{run.name} {step.name} {invocation.id}"
        task = cls(kind=step.kind, identity=run.plan.identity(step), asked_by=asked_by)
        task.owner_run, task.step, task.invocation, task.runs = run, step, invocation, runs
        return task

    def requires(self) -> list["BuildStep"]:
        return [self.of(self.owner_run, one.step, self.invocation, self.runs) for one in self.step.parents.values()]

    @property
    def priority(self) -> int:
        """Steps run in the plan's order, so that a bad corpus is found before a model is loaded."""
        return -[step.name for step in self.owner_run.plan.goals(None)].index(self.step.name)

    def complete(self) -> bool:
        return self.owner_run.plan.artifact(self.step) is not None

    def run(self) -> None:
        run, step, invocation = self.owner_run, self.step, self.invocation
        wanting = [other for other in self.runs if self.identity in other.plan.identities]
        if wanting and all(_has_just_failed(other, invocation) for other in wanting):
            raise ChildProcessError("Every run that needs this step has failed.")
        try:
            with invocation.show_step(run.name, step):
                if invocation.workers > 1:
                    _build_in_own_process(run, step, invocation)
                else:
                    build_step(run.plan, step, run.name, invocation.id)
        except (Exception, SystemExit) as error:
            if step_failure(run, step).get("time", 0) < invocation.began:  # else its own process has said more
                run.failures[step.name] = describe_failure(error, step)
            raise ChildProcessError(str(error)) from error
        if step.name == "tokenizer" and invocation.until != "tokenizer" and (built := run.plan.artifact(step)):
            for note in built.manifest["notes"]:  # now, while there is still time to stop
                invocation.log(logging.INFO, f"Note: {note}")
        for other in wanting if invocation.workers == 1 else ():  # a worker's process saves its own run
            other.save()


class _Worker(luigi.worker.Worker):
    """Luigi would give each task a process, which needs a fork. A thread can wait for the step's own as well."""

    threads: ThreadPoolExecutor

    def _create_task_process(self, task: BuildStep) -> Any:
        process = super()._create_task_process(task)

        def start() -> None:
            process.use_multiprocessing = False
            self.threads.submit(process.run)

        process.start = start
        return process


def _has_just_failed(run: Run, invocation: Invocation) -> bool:
    """Here or in another process, since the command began. Such a run goes no further."""
    failures = [step_failure(run, step) for step in run.plan.goals(invocation.until)]
    return any(one.get("time", 0) > invocation.began and not one.get("interrupted") for one in failures)


def _submit(tasks: list[BuildStep], invocation: Invocation) -> None:
    try:
        worker = _Worker(
            scheduler=_scheduler(invocation.scheduler),
            worker_processes=invocation.workers,
            no_install_shutdown_handler=True,
            keep_alive=False,
            wait_interval=0.1,
            wait_jitter=0.0,
        )
        with worker, ThreadPoolExecutor(invocation.workers) as worker.threads, _leaving_no_process(invocation):
            for task in tasks:
                worker.add(task)
            worker.run()
    except luigi.rpc.RPCError as error:
        raise InputError(
            f"The scheduler at {redact(str(invocation.scheduler))} does not answer; start luigid, or drop --scheduler."
        ) from error


def _scheduler(url: str | None) -> Any:
    if url is None:
        return luigi.scheduler.Scheduler(prune_on_get_work=True, record_task_history=False)
    remote = luigi.rpc.RemoteScheduler(url if "://" in url else f"http://{url}")
    remote._rpc_retry_wait = 2  # by default a mistyped address takes a minute to be noticed
    return remote


@contextmanager
def _stoppable() -> Iterator[None]:
    """SIGTERM stops the run as Ctrl-C does."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        yield
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


@contextmanager
def _leaving_no_process(invocation: Invocation) -> Iterator[None]:
    """Entered once Luigi has made its queue, whose resource tracker under spawn ignores SIGTERM."""
    strangers = set(psutil.Process().children(recursive=True))
    try:
        yield
    except BaseException:
        invocation.stopping.set()
        ours = [child for child in psutil.Process().children(recursive=True) if child not in strangers]
        for child in ours:
            with suppress(psutil.Error):
                child.terminate()
        for child in psutil.wait_procs(ours, _STOP_SECONDS)[1]:
            child.kill()
        raise


def _build_in_own_process(run: Run, step: Step, invocation: Invocation) -> None:
    """A fresh one, with its share of the cores and one GPU."""
    threads = str(max(1, usable_cores() // invocation.workers))
    settings = dict.fromkeys(_THREAD_VARIABLES, threads) | {PARENT_VARIABLE: str(os.getpid())}
    command = [sys.executable, "-m", __name__, str(run.store.outputs), run.name, step.name, invocation.id]
    with _one_gpu(run) as gpu:
        if invocation.stopping.is_set():
            return
        status = subprocess.run(command, env=os.environ | settings | gpu, stdout=sys.__stderr__).returncode
    if run.plan.artifact(step) or invocation.stopping.is_set():
        return
    error = ChildProcessError(f"Its process was killed (status {status}), perhaps for lack of memory.")
    if step_failure(run, step).get("time", 0) < invocation.began:
        work = run.store.work_folder(str(run.plan.key(step)))
        work.folder.mkdir(parents=True, exist_ok=True)
        write_json(work.failure, describe_failure(error, step))
    raise error


@contextmanager
def _one_gpu(run: Run) -> Iterator[dict[str, str]]:
    """Waits for a GPU that no other worker of this command has."""
    store = run.store
    for gpu in cycle(visible_gpus(run.workflow.device)):
        path = store.work / f"gpus-{os.getpid()}" / gpu.replace("/", "-")
        if not is_held(path):
            with store.locks.hold(path):
                yield {"CUDA_VISIBLE_DEVICES": gpu}
            return
        time.sleep(_GPU_POLL_SECONDS)
    yield {}


def _work(outputs: str, name: str, step: str, invocation: str) -> int:
    die_with_parent()
    configure_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run = Run(Store(Path(outputs)), name)
        build_step(run.plan, run.plan.steps[step], name, invocation)
        run.save()
    except (Exception, KeyboardInterrupt):  # the step's folder holds the error and its log
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_work(*sys.argv[1:]))
