"""One rank of the training that launch.py starts. It reports through files beside the spec's."""

import logging
import os
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

from tokengraft.pipeline.system.errors import InputError, first_line
from tokengraft.pipeline.system.files import write_json
from tokengraft.pipeline.system.hardware import die_with_parent
from tokengraft.pipeline.system.progress import listener
from tokengraft.pipeline.train.launch import OUTCOME, PROGRESS
from tokengraft.pipeline.train.spec import TrainingSpec


def main(path: Path) -> None:
    die_with_parent()
    from tokengraft.pipeline.train.loop import train

    is_first, warnings = os.environ.get("RANK") == "0", BufferingHandler(sys.maxsize)
    logging.getLogger("tokengraft").addHandler(warnings)
    if is_first:
        listener.set(lambda *state: write_json(path.with_name(PROGRESS), {"state": state}))
    try:
        report = train(TrainingSpec.model_validate_json(path.read_bytes()))
    except Exception as error:
        if not path.with_name(OUTCOME).exists():  # the first error is the cause of the others
            write_json(
                path.with_name(OUTCOME), {"error": f"{first_line(error)}.", "bad_input": isinstance(error, InputError)}
            )
        raise
    if is_first:
        write_json(
            path.with_name(OUTCOME), {"report": report, "notes": [note.getMessage() for note in warnings.buffer]}
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
