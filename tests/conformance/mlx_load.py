"""Runs in MLX's own Python. Each line of input is a task, in JSON, and gets a line of output.

`{"folder", "tokens"}` loads a folder and saves its float32 logits beside it. With `"convert"`, mlx-lm's own
converter first makes the folder from that one.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm import convert
from mlx_lm.utils import load_model


def run(task):
    folder = Path(task["folder"])
    if "convert" in task:
        convert(task["convert"], str(folder), **task["options"])
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    np.save(folder.with_suffix(".npy"), np.array(model(mx.array(task["tokens"])[None])[0]))


if __name__ == "__main__":
    mx.disable_compile()
    # An embedding in a float mode gives bfloat16 rows whatever the model's dtype, and Gemma then scales them.
    look_up = nn.QuantizedEmbedding.__call__
    nn.QuantizedEmbedding.__call__ = lambda self, tokens: look_up(self, tokens).astype(mx.float32)
    for line in sys.stdin:
        error = None
        try:
            with redirect_stdout(sys.stderr):
                run(json.loads(line))
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
        print(json.dumps(error), flush=True)
