"""How llama.cpp is found and started for the serve check."""

import os
import shutil
import sys
from pathlib import Path

from weighbridge.ir.cores import usable_cores
from weighbridge.runtimes.engines.interface import Request, Scores
from weighbridge.runtimes.engines.process import absent, run_worker
from weighbridge.runtimes.llama_cpp import worker

_NAME = "llama.cpp"
_PROGRAMS = ("llama-server", "llama-cli", "llama-results")
_LIBRARIES = ("libllama.so", "libllama.so.[0-9]", "libllama.dylib")
# From the folder of programs: a build's own layout, then those of package managers.
_PLACES = (".", "../lib", "../lib64", "../lib/*-linux-gnu", "../lib/*-linux-gnu/llama")


def score(request: Request) -> Scores:
    source = request.stored.source
    settings = {
        "package": "numpy",
        "library": str(find_library(request.runtime_path)),
        # Of a split file, llama.cpp takes only the first part.
        "path": str(min(source.origin.weight_files, default=request.path).absolute()),
        "texts": request.texts,
        "threads": 1 if os.environ.get("OMP_NUM_THREADS") == "1" else usable_cores(),
    }
    answer = run_worker(_NAME, Path(sys.executable), worker.__file__, request, settings)
    matrices = (name for name, tensor in source.tensors.items() if len(tensor.shape) > 1)
    types = {source.encodings.get(name, source.tensors[name].dtype) for name in matrices}
    return Scores.of(answer | {"kernels": sorted(types)})


def find_programs(given: Path | None) -> Path:
    """`given` is the folder of programs, the environment that holds it, or one of the programs."""
    folders = [] if given is None else [given.parent] if given.is_file() else [given, given / "bin"]
    search_path = os.pathsep.join(map(str, folders)) or None
    for name in _PROGRAMS:
        if program := shutil.which(name, path=search_path):
            return Path(program).resolve().parent
    raise absent(_NAME, f"{given or 'the PATH'} has none of {', '.join(_PROGRAMS)}")


def find_library(given: Path | None) -> Path:
    """The programs take only text. The library that they are built on takes token ids too."""
    programs = find_programs(given)
    found = (path for place in _PLACES for name in _LIBRARIES for path in programs.glob(f"{place}/{name}"))
    if library := next(found, None):
        return library
    raise absent(_NAME, f"the programs in {programs} have no libllama; build with BUILD_SHARED_LIBS=ON")
