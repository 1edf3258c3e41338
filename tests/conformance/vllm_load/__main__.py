"""Puts checkpoint folders through real vLLM's load on a CPU, and prints a line of JSON for each.

    .venv-vllm/bin/python -m tests.conformance.vllm_load --gpu a100 FOLDER...

Without folders, it reads their names from the standard input, one a line.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import warnings

from tests.conformance.vllm_load.pretend import GPUS, pretend


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*")
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--trace", action="store_true", help="say which layer each dense matrix goes to")
    arguments = parser.parse_args()
    # vLLM prints too, so the results get the standard output to themselves.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    gc.disable()  # the imports make millions of objects that all stay
    pretend(arguments.gpu)
    from tests.conformance.vllm_load.load import join_group, load
    from tests.conformance.vllm_load.trace import trace

    with tempfile.TemporaryDirectory() as scratch:
        join_group(f"{scratch}/store")
        gc.freeze()
        gc.enable()
        for folder in arguments.folders or (line.rstrip("\n") for line in sys.stdin):
            result = trace(folder) if arguments.trace else load(folder, arguments.tensor_parallel)
            print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    main()
