"""Builds one checkpoint's model, loads it, and looks for what went wrong without an error."""

import os
import re
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.parameter import SharedWeightParameter
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.conformance.workers import describe

# Parameters that have a default, or that the forward pass does not use, where the checkpoint lacks them.
_OPTIONAL = re.compile(
    r"\.pooler\.|\.g_idx$|\.(q|k|v|prob)_(scale|zero_point)$|\.w(13|2)_bias$|input_(global_)?scale$"
)
_SCALES = re.compile(r"[._](weight_scale\w*|weight_global_scale|scales|weight_zero_point|zero_point)$")


def join_group(store):
    """A process group of this process alone. `store` is a file that does not exist yet."""
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        initialize_model_parallel(1, 1)
    get_tp_group().device = torch.device("cpu")


@contextmanager
def configured(folder, tensor_parallel=1, **arguments):
    """vLLM's config and loader for a folder, as the last of `tensor_parallel` ranks."""
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=1,
        tensor_parallel_size=tensor_parallel,
        enable_prefix_caching=False,
        async_scheduling=False,
        use_tqdm_on_load=False,
        compilation_config={"mode": 0, "custom_ops": ["none"]},
        **arguments,
    ).create_engine_config()
    get_tp_group().world_size, get_tp_group().rank_in_group = tensor_parallel, tensor_parallel - 1
    dtype = config.model_config.dtype
    with (
        _leaving_no_trace(config),
        set_current_vllm_config(config),
        set_default_torch_dtype(dtype),
        torch.no_grad(),
    ):
        yield config, get_model_loader(config.load_config)


@contextmanager
def _leaving_no_trace(config):
    """Building a model sets environment variables and edits classes, which would change the next model."""
    get_model_architecture(config.model_config)  # imports its class
    classes, waiting = {SupportsLoRA}, [torch.nn.Module, QuantizationConfig]
    while waiting:
        fresh = set(waiting.pop().__subclasses__()) - classes
        classes |= fresh
        waiting += fresh
    tables = (vars(each).get("packed_modules_mapping") for each in classes)
    with ExitStack() as stack:
        for table in (os.environ, *(table for table in tables if isinstance(table, dict))):
            stack.enter_context(patch.dict(table))
        yield


def load(folder, tensor_parallel=1):
    """`stage` is how far the load came. `loads` means that it ended, and used and filled what it should."""
    result = {"folder": str(folder), "loads": False, "stage": "config"}
    try:
        with configured(folder, tensor_parallel) as (config, loader):
            result["stage"] = "build"
            model = loader.create_model(config, config.model_config)
            result |= {"stage": "load", "kernels": _kernels(model)}
            unwritten, unread = _load_twice(model, loader, config.model_config, result)
    except Exception as error:
        return result | {"error": describe(error)}
    return result | {
        "stage": "done",
        "loads": not (unwritten or unread),
        "unwritten": unwritten,
        "unread": unread,
    }


class _Reads(TorchDispatchMode):
    """Notes the memory that operations other than views read."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            for given in (each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg])):
                if isinstance(given, torch.Tensor):
                    self.addresses.add(given.untyped_storage().data_ptr())
        return operation(*args, **(kwargs or {}))


def _load_twice(model, loader, model_config, result):
    """The parameters that no tensor filled, and the scales that were dropped though their codes were not."""
    tensors = {name: tensor.clone() for name, tensor in loader.get_all_weights(model_config, model)}

    def feed(*_):
        for name, tensor in tensors.items():
            result["last_tensor"] = name
            yield name, tensor
        del result["last_tensor"]

    loader.get_all_weights = feed

    def load_over(byte):
        for name, parameter in _parameters(model):
            is_placeholder = name.endswith(".weight") and not parameter.ndim
            if not (_OPTIONAL.search(name) or is_placeholder) and parameter.is_contiguous():
                _as_bytes(parameter).fill_(byte)
        loader.load_weights(model, model_config)
        return {name: _as_bytes(parameter).clone() for name, parameter in _parameters(model)}

    with _Reads() as reads:
        first = load_over(0x00)
    second = load_over(0xFF)
    unwritten = [name for name in first.keys() & second.keys() if not first[name].equal(second[name])]
    # A GPU's share that is narrower than a group gets no scales, and loading those raises nothing.
    unwritten += [name for name, data in second.items() if name.endswith(".scales") and not data.numel()]
    read = {
        name for name, tensor in tensors.items() if tensor.untyped_storage().data_ptr() in reads.addresses
    }
    used = {name.rpartition(".")[0] for name in read}
    unread = [
        name for name in tensors.keys() - read if _SCALES.search(name) and name.rpartition(".")[0] in used
    ]
    return _kinds(unwritten), _kinds(unread)


def _parameters(model):
    """Those that hold data of their own, which a transform's does not."""
    return [entry for entry in model.named_parameters() if not isinstance(entry[1], SharedWeightParameter)]


def _as_bytes(parameter):
    return parameter.data.reshape(-1).view(torch.uint8)


def _kinds(names):
    return sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})


def _kernels(model):
    found = set()
    for module in model.modules():
        chosen = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if chosen is not None and not type(chosen).__name__.startswith("Unquantized"):
            parts = [chosen, *(part for key, part in vars(chosen).items() if _is_kernel(key) and part)]
            found.add("/".join(getattr(part, "__name__", type(part).__name__) for part in parts))
    return sorted(found)


def _is_kernel(key):
    return key in ("kernel", "experts_cls") or key.endswith("_linear")
