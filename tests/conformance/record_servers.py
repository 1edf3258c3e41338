"""Records the models that vLLM and SGLang have code for, as `weighbridge/runtimes/common/servers.json`.

python -m tests.conformance.record_servers
"""

import json
from pathlib import Path

from tests.conformance import loaders
from weighbridge.runtimes.common import servers

FILE = Path(servers.__file__).with_suffix(".json")


def table():
    lists = {runtime: loaders.models_of(runtime) for runtime in ("sglang", "vllm")}
    rows = (f"{json.dumps(runtime)}: {json.dumps(own)}" for runtime, own in lists.items())
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    FILE.write_text(table())
