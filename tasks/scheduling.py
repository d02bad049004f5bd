"""Handing the steps of one or many runs to Luigi, as one graph."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import luigi
import luigi.interface
import luigi.rpc
import luigi.scheduler
import luigi.worker
import psutil

from tokengraft.pipeline.config.credentials import redact
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.commission import Commission
from tokengraft.tasks.luigi_tasks import BuildStep, has_just_failed
from tokengraft.tasks.runs import Run
from tokengraft.tasks.step import Step

_WAIT_SECONDS = 1.0
_STOP_SECONDS = 60


def carry_out(runs: list[Run], commission: Commission) -> None:
    """Until each run is done or has failed. Luigi's own verdict is never trusted."""
    logging.getLogger("luigi-interface").addHandler(logging.NullHandler())
    commission.runs = runs
    with _stoppable():
        while tasks := [BuildStep.of(run, step, commission) for run in runs for step in _feasible(run, commission)]:
            _submit(tasks, commission)
            if not commission.scheduler:
                break
            # A central scheduler lets go of a worker whose remaining tasks are running elsewhere.
            time.sleep(_WAIT_SECONDS)


def _feasible(run: Run, commission: Commission) -> list[Step]:
    if has_just_failed(run, commission):
        return []
    return [step for step in run.plan.goals(commission.until) if not run.plan.artifact(step)]


def _submit(tasks: list[BuildStep], commission: Commission) -> None:
    try:
        with luigi.worker.Worker(
            scheduler=_scheduler(commission.scheduler),
            worker_processes=commission.workers,
            no_install_shutdown_handler=True,
            keep_alive=False,
            wait_interval=0.1,
            wait_jitter=0.0,
        ) as worker:
            for task in tasks:
                worker.add(task)
            worker.run()
    except luigi.rpc.RPCError as error:
        raise InputError(
            f"The scheduler at {redact(str(commission.scheduler))} does not answer; start luigid, or drop --scheduler."
        ) from error


def _scheduler(url: str | None) -> Any:
    if url is None:
        return luigi.scheduler.Scheduler(prune_on_get_work=True, record_task_history=False)
    remote = luigi.rpc.RemoteScheduler(url if "://" in url else f"http://{url}")
    remote._rpc_retry_wait = 2  # by default a mistyped address takes a minute to be noticed
    return remote


@contextmanager
def _stoppable() -> Iterator[None]:
    """SIGTERM stops the run as Ctrl-C does, and no process that the run started outlives it."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    strangers = set(psutil.Process().children(recursive=True))
    try:
        yield
    except KeyboardInterrupt:
        ours = [child for child in psutil.Process(os.getpid()).children(recursive=True) if child not in strangers]
        for child in ours:
            with suppress(psutil.Error):
                child.terminate()
        for child in psutil.wait_procs(ours, _STOP_SECONDS)[1]:
            child.kill()
        raise
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
