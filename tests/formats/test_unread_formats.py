"""A sound checkpoint of a format that is not read is refused by name, and never called damaged."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.adapters import K_PROJ

CODES = torch.zeros(8, 16, dtype=torch.uint8)
# The config's section, the module's tensors, and what the refusal must name.
CASES = {
    "quark": ({"quant_method": "quark"}, {"weight": CODES.view(torch.float4_e2m1fn_x2)}, "quark"),
    "torchao": ({"quant_method": "torchao"}, {"_weight_qdata": CODES}, "torchao"),
    "no weights that we know": ({"quant_method": "hqq"}, None, "hqq"),
    "no method": ({"nbits": 4, "axis": 1}, {"weight": CODES}, "nbits, axis"),
    "no config": (None, {"weight._data": CODES}, "quanto"),
}
COMMANDS = (
    "inspect {0}",
    "audit {0}",
    "audit {0} --headers-only",
    "verify {0}",
    "convert {0} {0}-out --to dense",
    "generate {0} --prompt x",
)


@pytest.mark.parametrize("case", CASES)
def test_every_command_exits_with_2_and_names_the_format(case, tmp_path, cli):
    section, parts, named = CASES[case]
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": section}))
    if parts:
        save_file(
            {f"{K_PROJ}.{part}": tensor for part, tensor in parts.items()}, folder / "model.safetensors"
        )
    for command in COMMANDS:
        code, _, error = cli(*command.format(folder).split())
        assert code == 2 and named in error, (command, error)
