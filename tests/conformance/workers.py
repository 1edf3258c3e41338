"""What the programs share that put folders through a real loader: the GPUs, and a line of JSON a folder."""

import json
import os
import sys
import traceback
import warnings

# The name that the driver gives, the compute capability and the number of multiprocessors.
GPUS = {
    "a100": ("NVIDIA A100-SXM4-80GB", 80, 108),
    "l40s": ("NVIDIA L40S", 89, 142),
    "h100": ("NVIDIA H100 80GB HBM3", 90, 132),
    "b200": ("NVIDIA B200", 100, 148),
}


def stay_local():
    """Call this before any import of a loader, which may report usage or probe an outside address."""
    os.environ.update(
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOOPBACK_IP="127.0.0.1",
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        CUDA_VISIBLE_DEVICES="",
        TORCHDYNAMO_DISABLE="1",
    )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")


def add_common_arguments(parser):
    parser.add_argument("folders", nargs="*", help="without any, names are read from the standard input")
    parser.add_argument("--gpu", choices=GPUS, default="h100")


def claim_output():
    """Loaders print too, so the results get the standard output to themselves."""
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return results


def answer_each(folders, ask, results):
    for folder in folders or (line.rstrip("\n") for line in sys.stdin):
        print(json.dumps(ask(folder)), file=results, flush=True)


def describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]} ({place})"


def always(answer):
    return lambda *_, **__: answer


def pretend_to_humming(gpu):
    from types import SimpleNamespace

    from humming.device import DeviceInfo

    name, capability, processors = GPUS[gpu]
    major, minor = divmod(capability, 10)
    versions = {"sm_version": capability, "sm_major": major, "sm_minor": minor}
    DeviceInfo._get_value = always(SimpleNamespace(name=name, sm_count=processors, is_ppu=False, **versions))
