"""Puts checkpoint folders through real vLLM's load on a CPU, and prints a line of JSON for each.

.venv-loaders/bin/python -m tests.conformance.vllm_load --gpu a100 FOLDER...
"""

import argparse
import gc
import tempfile
from functools import partial

from tests.conformance.vllm_load.pretend import pretend
from tests.conformance.workers import add_common_arguments, answer_each, claim_output


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_common_arguments(parser)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--trace", action="store_true", help="say which layer each dense matrix goes to")
    arguments = parser.parse_args()
    results = claim_output()
    gc.disable()  # the imports make millions of objects that all stay
    pretend(arguments.gpu)
    from tests.conformance.vllm_load.load import join_group, load
    from tests.conformance.vllm_load.trace import trace

    with tempfile.TemporaryDirectory() as scratch:
        join_group(f"{scratch}/store")
        gc.freeze()
        gc.enable()
        ask = trace if arguments.trace else partial(load, tensor_parallel=arguments.tensor_parallel)
        answer_each(arguments.folders, ask, results)


if __name__ == "__main__":
    main()
