"""`python launcher.py WORKER REQUEST ANSWER` calls a worker's `score(request, answer)`, on JSON files.

This runs in the runtime's own Python, so it imports nothing of ours.
"""

import json
import os
import runpy
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def main(worker: str, request_file: str, answer_file: str) -> None:
    request = json.loads(Path(request_file).read_bytes())
    answer: dict[str, Any] = {"is_installed": find_spec(request["package"]) is not None}
    try:
        if answer["is_installed"]:
            runpy.run_path(worker)["score"](request, answer)
    except BaseException as error:
        traceback.print_exc()
        answer["error"] = f"{type(error).__name__}: {error}"
    Path(answer_file).write_text(json.dumps(answer), "utf-8")
    sys.stdout.flush()
    sys.stderr.flush()
    # Engines can hang while they shut down, and the supervisor ends whatever is left.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
