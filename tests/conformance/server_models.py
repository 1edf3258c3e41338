"""Prints, as JSON, the models that a server has code for. Runs in the loaders' environment."""

import json
import re
import sys
from pathlib import Path

from tests.conformance import sglang_dispatch, workers


def of_vllm():
    from vllm.model_executor.models import registry
    from vllm.transformers_utils import config

    patched = (config._THINKER_MODEL_TYPES, config._PATCH_HF_NESTED_ROPE_VALIDATION)
    return {
        "classes": registry._VLLM_MODELS,
        "borrowed_classes": [
            name for name, (module, _) in registry._VLLM_MODELS.items() if module == "transformers"
        ],
        "dropped_classes": registry._PREVIOUSLY_SUPPORTED_MODELS,
        # Its parser names the last three in its code.
        "config_types": set(config._CONFIG_REGISTRY).union(
            *patched, ["longcat_flash", "inkling_mm_model", "moss_transcribe_diarize"]
        ),
    }


def of_sglang():
    sglang_dispatch.pretend("h100")
    import sglang.srt.hf_transformers.common
    from transformers import CONFIG_MAPPING

    # Its registry imports every model, and passes over those that need a GPU's libraries.
    sources = Path(sglang.__file__).with_name("srt").glob("models/**/*.py")
    entries = (re.findall(r"(?m)^EntryClass = (\[[^]]*\]|\w+)", path.read_text()) for path in sources)
    return {
        "classes": re.findall(r"\b[A-Z]\w+", re.sub("#.*", "", "\n".join(map("\n".join, entries)))),
        "config_types": [*CONFIG_MAPPING._extra_content, "longcat_flash"],
    }


if __name__ == "__main__":
    results = workers.claim_output()
    workers.stay_local()
    lists = {"vllm": of_vllm, "sglang": of_sglang}[sys.argv[1]]()
    print(json.dumps({key: sorted(set(names)) for key, names in lists.items()}), file=results, flush=True)
