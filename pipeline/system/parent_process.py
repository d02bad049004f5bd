"""Ending a worker process when the command that started it is killed."""

import os
import threading
import time

import psutil

PARENT_VARIABLE = "TOKENGRAFT_PARENT"
_POLL_SECONDS = 0.25


def die_with_parent() -> None:
    """Under a cluster's launcher the variable is unset, and the cluster does this."""
    if PARENT_VARIABLE in os.environ:
        threading.Thread(target=_watch, args=(int(os.environ[PARENT_VARIABLE]),), daemon=True).start()


def _watch(pid: int) -> None:
    try:
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    finally:
        os._exit(1)
