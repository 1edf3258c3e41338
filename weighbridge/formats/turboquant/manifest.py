"""The kernel pins that sidecars have carried. They describe C kernels, and never depend on a checkpoint.

Era 0 has no manifest, era 1 pins labels, era 2 the digests of single C tables, era 3 those of whole files.
"""

from dataclasses import dataclass

from weighbridge.formats.turboquant.json_schemas import Kind
from weighbridge.ir.checkpoint import Json

_PLUGINS = "packages/native/plugins"
_NATIVE = "plugins/plugin-local-inference/native"
_TURBO_KERNELS = f"{_NATIVE}/reference/turbo_kernels.c"
_TURBO_TABLES = f"{_PLUGINS}/turboquant-cpu/src/tbq_block_ref.c"
_QJL_HEADER = "qjl-cpu/include/qjl/qjl.h"
_POLAR_HEADER = "polarquant-cpu/include/polarquant/polar_centroids.h"
_TURBO_PIN = "sha256:d2fe34ddf270c3de0ea78dc840bf18f8bc9c9175c32489700ed62e70c7a95429"
_QJL_PIN = "sha256:84048dea7812cf87e0c002aa2be69443e4228c10b326a9e5b1aa2d3668fbab58"


@dataclass(frozen=True)
class KernelTarget:
    layout: str
    tolerance: float
    label: str
    # Era 2: the digest, the file, and the C array in it (None: the whole file).
    table_pin: str
    table_file: str
    table: str | None
    # Era 3: the known digests and their file.
    file_pins: tuple[str, ...]
    file: str


TARGETS = {
    "turbo3": KernelTarget(
        "block_turbo3_0:v1",
        0.05,
        "turbo_centroids_3bit:8xfp32:seed42:v1",
        "sha256:edc3ccfadf06e038e79d9dd763b89a6fb359742521ddf1950fe7b40fe55f0a5e",
        _TURBO_TABLES,
        "TBQ3_CODEBOOK",
        (_TURBO_PIN,),
        _TURBO_KERNELS,
    ),
    "turbo4": KernelTarget(
        "block_turbo4_0:v1",
        0.01,
        "turbo_centroids_4bit:16xfp32:seed42:v1",
        "sha256:2e8b3c0c2668f3e2243734a0b679ea57d333b5509fea097122afce8066b959a5",
        _TURBO_TABLES,
        "TBQ4_CODEBOOK",
        (_TURBO_PIN,),
        _TURBO_KERNELS,
    ),
    "turbo3_tcq": KernelTarget(
        "block_turbo3_tcq:v1",
        0.03,
        "turbo3_tcq_codebook:512xfp32:seed42:v1",
        "sha256:df82e32eed0df23f5a88fe9afbb077a03e3067c8690dcc55997ad01fb54e96be",
        _TURBO_KERNELS,
        "ELIZA_TURBO3_TCQ_CODEBOOK",
        (_TURBO_PIN,),
        _TURBO_KERNELS,
    ),
    "qjl1_256": KernelTarget(
        "block_qjl1_256:v1:34bytes:packed",
        0.05,
        "qjl1_256_layout:34bytes:lsb_first:bf16_norm:v1",
        _QJL_PIN,
        f"{_PLUGINS}/{_QJL_HEADER}",
        None,
        (_QJL_PIN,),
        f"{_NATIVE}/{_QJL_HEADER}",
    ),
    "polar_q4": KernelTarget(
        "block_q4_polar:v1:82bytes:packed",
        0.001,
        "polar_q4_centroids:16xfp32:lloyd_max_niter100:v1",
        "sha256:cce740dff7143a258ea01a482a539f2485acc959895e8dbc3ce2945f034ec329",
        f"{_PLUGINS}/{_POLAR_HEADER}",
        "POLAR_Q4_CENTROIDS",
        (
            "sha256:0521cf4ab10ec5e482d5062c5dec9dd1db17022e83812ee2206ff5d3702dff7f",
            "sha256:6f0e9e204f10df190385e8f0f60055db2adbfabc611ade503be3f888eb04d399",
        ),
        f"{_NATIVE}/{_POLAR_HEADER}",
    ),
}


def current_manifest(kind: Kind) -> Json:
    """The era 3 manifest, with upstream's pins."""
    targets = {name: TARGETS[name] for name in kind.targets}
    return {
        "kernel_target": list(targets),
        "block_layout_version": {name: target.layout for name, target in targets.items()},
        "codebook_hash": {name: target.file_pins[0] for name, target in targets.items()},
        "codebook_hash_source": {name: [target.file] for name, target in targets.items()},
        "per_block_tolerance": {name: target.tolerance for name, target in targets.items()},
        "target_class": kind.target_class,
    }
