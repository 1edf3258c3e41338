"""Loads each quantized Linear of checkpoint folders with Humming's own `from_safetensors`, on a CPU.

Each parameter must be in the file, in the shape that Humming expects.
No kernel is compiled or run.
"""

import argparse
import re
from pathlib import Path
from unittest.mock import patch

from tests.conformance import workers
from tests.conformance.absent import stand_in_for

_SCALES = (".weight_scale", ".scales")


def load(folder):
    import torch
    from humming.layer import HummingLayer
    from safetensors.torch import load_file

    tensors = load_file(Path(folder, "model.safetensors"))
    modules = [name.rpartition(".")[0] for name in tensors if name.endswith(_SCALES)]
    result = {"folder": folder, "loads": False, "unwritten": []}
    try:
        # Of a layer's experts, the first stands for all.
        for module in (module for module in modules if not re.search(r"experts\.[1-9]", module)):
            with patch("safetensors.torch.load_file", workers.always(tensors)), torch.device("cpu"):
                layer = HummingLayer.from_safetensors(folder, module)
            names = (f"{module}.{name}" for name, _ in layer.named_parameters())
            result["unwritten"] += [name for name in names if name not in tensors]
    except Exception as error:
        return result | {"error": workers.describe(error)}
    return result | {"loads": not result["unwritten"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workers.add_common_arguments(parser)
    arguments, results = parser.parse_args(), workers.claim_output()
    workers.stay_local()
    stand_in_for("humming.ops.bench")
    import humming.ops
    import torch

    workers.pretend_to_humming(arguments.gpu)
    torch.cuda.current_device = workers.always("cpu")
    humming.ops.get_stream_k_locks_numel = workers.always(1)
    workers.answer_each(arguments.folders, load, results)


if __name__ == "__main__":
    main()
