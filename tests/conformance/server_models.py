"""Prints, as JSON, the models that a server has code for. Runs in the loaders' environment."""

import json
import re
import sys
from contextlib import suppress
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
    folder = Path(sglang.__file__).with_name("srt") / "models"
    sources = {str(path.relative_to(folder)): path.read_text() for path in folder.glob("**/*.py")}
    wanting_silu = [
        name for file in sources if _wants_silu(file, sources) for name in _entries(sources[file])
    ]
    return {
        "classes": [name for text in sources.values() for name in _entries(text)],
        "config_types": [*CONFIG_MAPPING._extra_content, "longcat_flash"],
        "silu_classes": filter(_has_silu_by_default, wanting_silu),
        "falls_back_by_class": True,
    }


def _entries(source):
    listed = "\n".join(re.findall(r"(?m)^EntryClass = (\[[^]]*\]|\w+)", source))
    return re.findall(r"\b[A-Z]\w+", re.sub("#.*", "", listed))


def _wants_silu(file, sources):
    """Whether the file checks for it, or takes its MLP or its whole decoder from a file that does."""
    imports = re.findall(r"(?m)^from sglang\.srt\.models\.(\w+) import (\([^)]*\)|.*)", sources[file])
    return 'if hidden_act != "silu":' in sources[file] or any(
        re.search(r"MLP\b|ForCausalLM\b", names) and _wants_silu(f"{module}.py", sources)
        for module, names in imports
        if f"{module}.py" in sources
    )


def _has_silu_by_default(name):
    """If not, the check that was found is for another part of the model. A wrapper may have any decoder."""
    import transformers

    with suppress(Exception):  # transformers lacks many of these classes
        config = getattr(transformers, name).config_class()
        return config.get_text_config() is config and config.hidden_act == "silu"
    return False


if __name__ == "__main__":
    results = workers.claim_output()
    workers.stay_local()
    lists = {"vllm": of_vllm, "sglang": of_sglang}[sys.argv[1]]()
    facts = {key: value if value is True else sorted(set(value)) for key, value in lists.items()}
    print(json.dumps(facts), file=results, flush=True)
