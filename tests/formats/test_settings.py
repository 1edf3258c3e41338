import pytest

import weighbridge
from tests.support.adapters import edit_settings
from tests.support.fixtures import writable_copy


@pytest.mark.parametrize(
    "name",
    ["gptq-awq/awq-gemm-w4-g128", "gptq-awq/gptq-w4-g32-asym-descact", "compressed-tensors/nvfp4-w4a4"],
)
@pytest.mark.parametrize(("key", "value"), [("rotation", "hadamard"), ("rotation_config", {"r4": True})])
def test_a_rotation_that_the_files_do_not_hold_is_refused(tmp_path, name, key, value):
    folder = writable_copy(name, tmp_path)
    edit_settings(folder, **{key: value})
    with pytest.raises(weighbridge.UnsupportedError, match=f"{key} is not supported"):
        weighbridge.open(folder)
    edit_settings(folder, **{key: ""})
    assert weighbridge.open(folder).weights
