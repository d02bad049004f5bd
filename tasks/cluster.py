"""A run's `train` stage under a cluster's own launcher. No rank runs Luigi, and rank 0 publishes.

torchrun --nnodes 2 --nproc-per-node 8 ... -m tokengraft.tasks.cluster NAME --outputs DIR
"""

import argparse
import os
import sys
import time
from pathlib import Path

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.hardware import configure_libraries
from tokengraft.tasks.runs.building import build_step, exit_status, explain, job_for
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.store.artifacts import Store

_POLL_SECONDS = 1.0


def train_as_rank(run: Run, rank: int) -> None:
    plan, step = run.plan, run.plan.finals["train"]
    if not plan.result("init") or plan.is_budget_due:
        mend = run.store.command("rerun", run.name, "--until", "init")
        raise InputError(f"Stage init of {run.name} is not done; run {mend}.")
    if plan.artifact(step):
        return
    if rank == 0:
        run.stop_after("train")
        with run.activate():
            for due in plan.steps_of("train"):
                build_step(plan, due, run.name, "cluster")
            if run.choose():
                mend = run.store.command("rerun", run.name, "--until", "init")
                sys.stderr.write(f"{run.plan.inputs.retries.reasons[-1]} Run {mend}, and launch this again.\n")
        return
    while not (key := plan.key(step)):  # rank 0 is writing the token files
        time.sleep(_POLL_SECONDS)
    step.build(job_for(plan, step, run.store.work_folder(key), run.name))


def main() -> int:
    parser = argparse.ArgumentParser(prog="tokengraft.tasks.cluster", description=__doc__)
    parser.add_argument("name", help="a run that is done up to `init`")
    parser.add_argument("--outputs", type=Path, default=Path("outputs"), help="a folder that every machine shares")
    arguments = parser.parse_args()
    configure_libraries()
    try:
        train_as_rank(Run(Store(arguments.outputs), arguments.name), int(os.environ.get("RANK", "0")))
    except (Exception, KeyboardInterrupt) as error:
        sys.stderr.write(f"Error: {explain(error)}\n")
        return exit_status(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
