"""Settings of DeepSeek's architecture that servers build their layers by, and transformers passes over."""

from collections.abc import Iterator

from weighbridge.families.sizes import count
from weighbridge.ir.checkpoint import text_config
from weighbridge.ir.name_order import indices_of
from weighbridge.runtimes.common.servers import AS_PUBLISHED
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Problem, limit
from weighbridge.runtimes.stored import Stored

DEEPSEEK_TYPES = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2")


def routers(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    decoder, names = text_config(stored.checkpoint.config), stored.source.tensors
    if decoder.get("model_type") not in DEEPSEEK_TYPES:
        return
    layers = [int(n) for name in names if name.endswith(".mlp.gate.weight") for n in indices_of(name)]
    has_biases = any(name.endswith(".e_score_correction_bias") for name in names)
    if layers and (method := decoder.get("topk_method")) is not None and has_biases != (method == "noaux_tc"):
        message = "the loader's routers have a bias just if the method is noaux_tc, unlike those stored"
        yield limit(message, AS_PUBLISHED, found=method).at(["topk_method"])
    step, depth = count(decoder, "moe_layer_freq"), count(decoder, "num_hidden_layers")
    if step and any(layer % step for layer in layers if layer < depth):
        message = "the loader builds a dense MLP in a layer that stores experts"
        yield limit(message, AS_PUBLISHED, found=step).at(["moe_layer_freq"])
