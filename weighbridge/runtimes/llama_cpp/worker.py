"""Loads a GGUF file through llama.cpp's C interface, and scores and tokenizes with it.

This runs in a process of its own, since llama.cpp aborts on some files. It imports nothing of ours.
"""

import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

# From 32 tokens on, a build with BLAS dequantizes the weights, and skips the kernels that generation uses.
_BATCH_TOKENS = 16
_ERROR_LEVEL = 4
_GPU_KINDS = (1, 2)
_Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)


# Releases add fields to these two. We set only the leading ones, and pass on the library's own defaults.
class _ModelOptions(ctypes.Structure):
    _fields_ = (("devices", POINTER(c_void_p)), ("rest", c_void_p * 128))


class _ContextOptions(ctypes.Structure):
    _fields_ = (("n_ctx", c_uint32), ("n_batch", c_uint32), ("n_ubatch", c_uint32), ("rest", c_void_p * 128))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", c_void_p),
        ("n_seq_id", c_void_p),
        ("seq_id", c_void_p),
        ("logits", POINTER(c_int8)),
    )


# The result of each function, then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_commit": (c_char_p,),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_type": (c_int32, c_void_p),
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "llama_log_set": (None, _Logger, c_void_p),
    "llama_backend_init": (None,),
    "llama_model_default_params": (_ModelOptions,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _ModelOptions),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, POINTER(c_int32), c_int32, c_bool, c_bool),
    "llama_context_default_params": (_ContextOptions,),
    "llama_init_from_model": (c_void_p, c_void_p, _ContextOptions),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (POINTER(c_float), c_void_p),
}


def score(request: dict[str, Any], answer: dict[str, Any]) -> None:
    """Fills `answer` step by step, so that a failure leaves what was learnt before it."""
    llama = _open(request["library"])
    errors: list[str] = []

    def keep_errors(level: int, text: bytes, _: object) -> None:
        if level == _ERROR_LEVEL:
            errors.append(text.decode(errors="replace"))

    logger = _Logger(keep_errors)
    llama.llama_log_set(logger, None)
    devices = map(llama.ggml_backend_dev_get, range(llama.ggml_backend_dev_count()))
    gpus = [
        each for each in devices if request["use_gpu"] and llama.ggml_backend_dev_type(each) in _GPU_KINDS
    ]
    answer["version"] = f"{llama.ggml_commit().decode()} (ggml {llama.ggml_version().decode()})"
    answer["device"] = llama.ggml_backend_dev_description(gpus[0]).decode() if gpus else "cpu"
    model_options = llama.llama_model_default_params()
    if not gpus:
        model_options.devices = (c_void_p * 1)()
    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = max(_BATCH_TOKENS, *map(len, request["windows"]))
    options.n_ubatch = _BATCH_TOKENS
    model = llama.llama_model_load_from_file(os.fsencode(request["path"]), model_options)
    context = model and llama.llama_init_from_model(model, options)
    if not context:
        raise RuntimeError(" ".join(errors))
    llama.llama_set_n_threads(context, request["threads"], request["threads"])
    vocabulary = llama.llama_model_get_vocab(model)
    answer["text_tokens"] = [_tokenize(llama, vocabulary, text.encode()) for text in request["texts"]]
    answer["tokens"], answer["logprobs"] = [], []
    for window in request["windows"]:
        count = len(window)
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        batch = _Batch(count, (c_int32 * count)(*window), logits=(c_int8 * count)(*[1] * count))
        if llama.llama_decode(context, batch):
            raise RuntimeError(" ".join(errors))
        shape = count - 1, llama.llama_vocab_n_tokens(vocabulary)
        _add_scores(answer, llama.llama_get_logits(context), shape, window[1:], request["top"])


def _open(path: str) -> Any:
    llama = ctypes.CDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(llama, name)
        function.restype, function.argtypes = result, arguments
    # Some builds keep each backend in a library of its own, and look for it beside the running program.
    folder = os.path.dirname(path)
    for place in (folder, os.path.join(folder, os.pardir, "bin")):
        if not llama.ggml_backend_dev_count():
            llama.ggml_backend_load_all_from_path(os.fsencode(place))
    llama.llama_backend_init()
    return llama


def _tokenize(llama: Any, vocabulary: int, text: bytes) -> list[int]:
    room = -llama.llama_tokenize(vocabulary, text, len(text), None, 0, True, True)
    ids = (c_int32 * room)()
    llama.llama_tokenize(vocabulary, text, len(text), ids, room, True, True)
    return list(ids)


def _add_scores(
    answer: dict[str, Any], pointer: Any, shape: tuple[int, int], following: list[int], top: int
) -> None:
    # Imported after llama.cpp is loaded, which may need a newer C++ runtime than NumPy would bring in.
    import numpy as np

    logits = np.ctypeslib.as_array(pointer, shape)
    logits = logits - logits.max(1, keepdims=True)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True, dtype=np.float64))
    top = min(top, shape[1])
    likeliest = np.argpartition(-logits, top - 1, axis=1)[:, :top]
    order = np.argsort(-np.take_along_axis(logits, likeliest, 1), axis=1)
    chosen = np.column_stack([following, np.take_along_axis(likeliest, order, 1)])
    answer["tokens"] += chosen.tolist()
    answer["logprobs"] += np.take_along_axis(logprobs, chosen, 1).tolist()
