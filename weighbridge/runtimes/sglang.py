"""SGLang. Its layers are taken to have the usual names: only its choice of methods is held against it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

from weighbridge.families import Role
from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.skip_lists import SkipList
from weighbridge.formats.compressed_tensors.arguments import storage_format
from weighbridge.formats.compressed_tensors.config import parse_config
from weighbridge.formats.modelopt.algorithms import written_as
from weighbridge.formats.modelopt.config import Config as ModelOptConfig
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.scheme import FP4, FP8, WHOLE, Scheme, integer
from weighbridge.runtimes.common import (
    builders,
    config_groups,
    deepseek,
    files,
    fp8_format,
    fused,
    humming_format,
    spelling,
    weights,
)
from weighbridge.runtimes.common.ignore_lists import ignore_entries
from weighbridge.runtimes.common.layers import (
    Building,
    Fits,
    Kind,
    Layer,
    any_scheme,
    bank_layer,
    check_layers,
    stack_modules,
    usual_layer,
)
from weighbridge.runtimes.common.parallel import check_parallel
from weighbridge.runtimes.common.servers import AS_PUBLISHED, class_list, class_of, server
from weighbridge.runtimes.deployment import ADA, AMPERE, BLACKWELL, HOPPER, Deployment
from weighbridge.runtimes.engines.interface import DryLoad
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.runtime import Rule, Runtime, Support
from weighbridge.runtimes.stored import Stored, Use

_NO_METHOD = "the loader has no method for these weights with these activations"
_MARLIN_GROUPS = (WHOLE, 32, 64, 128)
_AUTO_ROUND_PACKINGS = ("auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:llm_compressor")
_MARLIN_ROWS, _MARLIN_COLUMNS = 64, 128
_GEMMA_ACTIVATION = "gelu_pytorch_tanh"


def _dense_places(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.is_embedding:
        yield limit("the loader builds a dense embedding, and only logs that it has no weights for it")
    elif use.is_expert and expert_layout(use.config).saved and use.format not in ("fp8", "mxfp4"):
        yield limit("the loader reads this model's experts only as the stacks that it was published with")
    elif use.family.role(use.module) is Role.ROUTER or use.family.is_served_dense(use.module):
        yield limit(
            "the loader builds this layer dense, whatever the config says", "Leave it dense with --exclude."
        )


def _compressed_tensors(use: Use, deployment: Deployment) -> Iterator[Problem]:
    has_method = _runs_experts if use.is_expert else _runs_linear
    if not has_method(use.scheme, deployment.gpu.capability):
        yield limit(f"{_NO_METHOD} in experts" if use.is_expert else _NO_METHOD, found=use.scheme)
    elif use.is_head and use.scheme.granularity == "block":
        yield limit("the loader refuses a head with block scales", found=use.scheme)
    elif use.scheme.granularity == "block" and use.is_followed and use.rows % use.scheme.cell_rows:
        yield limit("the parts of a fused layer must hold whole blocks of rows", found=use.rows)


def _runs_linear(scheme: Scheme, capability: int) -> bool:
    inputs = scheme.activations
    if scheme.element.kind == "int" and inputs is None:
        return _is_marlin_integer(scheme)
    if scheme.element == FP4:
        return True
    if scheme.is_microscaled:
        return False
    is_w8 = scheme.element.bits == 8 and not scheme.zero and scheme.granularity != "group"
    if scheme.element == FP8:
        return is_w8 and (scheme.granularity != "block" or (inputs is not None and capability > AMPERE))
    is_held = storage_format(scheme) == "int-quantized" and scheme.granularity != "block"
    return is_w8 and is_held and inputs is not None and inputs.granularity in ("token", "tensor")


def _runs_experts(scheme: Scheme, capability: int) -> bool:
    inputs = scheme.activations
    if scheme.element.kind == "int" and inputs is None:
        return _is_marlin_integer(scheme)
    if scheme.element == integer(4):
        return inputs is not None and inputs.element == FP8 and not scheme.zero and capability >= HOPPER
    is_fp8 = scheme.element == FP8 and scheme.granularity != "group" and inputs is not None
    return scheme.element == FP4 or (is_fp8 and capability > AMPERE)


def _is_marlin_integer(scheme: Scheme) -> bool:
    return scheme.element.bits in (4, 8) and scheme.cell_rows == 1 and scheme.cell_columns in _MARLIN_GROUPS


def _gptq(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.zero or not _is_marlin_integer(use.scheme):
        message = "the loader runs only symmetric GPTQ of 4 or 8 bits, in groups of 32, 64 or 128 or by row"
        yield limit(message, found=use.scheme)
    elif not (use.is_expert or _fits_marlin(use)):
        message = f"Marlin needs multiples of {_MARLIN_ROWS} rows and {_MARLIN_COLUMNS} columns"
        yield limit(message, found=f"{use.rows} x {use.columns}")


def _awq(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.cell_columns not in _MARLIN_GROUPS and (use.is_expert or use.dtype != "F16"):
        yield limit("outside Marlin's groups, the loader runs AWQ only in float16 Linears", found=use.scheme)
    elif use.scheme.cell_columns == WHOLE and (use.is_expert or not _fits_marlin(use)):
        yield limit("the loader runs AWQ with one group a row only in Linears that fit Marlin's tiles")


def _fits_marlin(use: Use) -> bool:
    return use.columns % _MARLIN_COLUMNS == 0 and (use.is_fused or use.rows % _MARLIN_ROWS == 0)


def _modelopt(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme = use.scheme
    if scheme.element == FP8 and scheme.granularity in ("channel", "block"):
        yield limit("of ModelOpt's FP8, the loader knows only one scale a matrix, and MXFP8", found=scheme)
    elif scheme.element == FP8 and scheme.is_microscaled and deployment.gpu.capability < BLACKWELL:
        yield limit("the loader runs MXFP8 only from sm_100 on", found=deployment.gpu)
    elif scheme.element == FP8 and deployment.gpu.capability < ADA:
        yield limit("the loader runs ModelOpt's FP8 only from sm_89 on", found=deployment.gpu)
    elif scheme.residual_rank or written_as(scheme) is None:
        yield limit("the loader has no method for this ModelOpt algorithm", found=scheme)


def _auto_round(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    packing = stored.settings and stored.settings.text("packing_format", _AUTO_ROUND_PACKINGS[0])
    if packing not in _AUTO_ROUND_PACKINGS:
        yield limit(f"the loader reads auto-round only as {', '.join(_AUTO_ROUND_PACKINGS)}", found=packing)
    for use, modules in stored.uses.items():
        if use.scheme.element.bits not in (2, 3, 4, 8) or use.scheme.is_nvfp4:
            yield limit(_NO_METHOD, found=use.scheme).at(modules)


def _humming_groups(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    values = stored.settings.values if stored.settings else {}
    if values.get("config_groups") and values.get("dynamic"):
        message = "config_groups takes the place of the top level, so the `dynamic` rules are lost"
        yield humming_format.misread_config(stored, message, Effect.REJECTED)


def _look_up(builder: Callable[[Stored], Building], reads_dtypes: bool = False) -> Rule:
    def rule(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
        family = stored.family

        def place(module: str) -> Layer | None:
            is_known = module in stored.checkpoint.weights or family.is_head(module)
            is_asked = is_known or family.is_block_linear(module) or family.expert_bank(module)
            return usual_layer(family, module) if is_asked and not family.is_embedding(module) else None

        return check_layers(stored, place, builder(stored), reads_dtypes)

    return rule


def _compressed_tensors_layers(stored: Stored) -> Building:
    assert stored.settings is not None
    config, file = parse_config(stored.settings, stored.family), stored.settings.file
    entries, listed = list(config.groups), config.settings.names("ignore")
    targets = builders.as_patterns(entries, file)
    patterns = builders.as_patterns((entry for entry in listed if entry.startswith("re:")), file)
    endings = set(listed)

    def is_ignored(name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[at:]) in endings for at in range(len(parts))) or patterns.match(name)

    def target(layer: Layer) -> str | None:
        if builders.is_listed(layer, partial(_under_any_name, stored, is_ignored)):
            return None
        names = stored.family.loader_names([layer.name, *layer.parts[:1]])
        index = min((i for i in map(targets.first, names) if i is not None), default=None)
        by_class = "Linear" if layer.kind is not Kind.HEAD and "Linear" in entries else None
        return by_class if index is None else entries[index]

    return builders.by_group(lambda layer: config.groups.get(target(layer) or ""))


def _under_any_name(stored: Stored, holds: Callable[[str], bool], name: str) -> bool:
    """Its own names for a model's parts are not recorded, so an entry counts under any loader's."""
    return holds(name) or any(map(holds, stored.family.loader_names([name]) - {name}))


def _modelopt_layers(stored: Stored) -> Building:
    """An entry matches a whole name or one of its segments, and its only wildcard is `*`."""
    entries = (re.escape(entry).replace(r"\*", ".*") + "$" for entry in ignore_entries(stored))
    patterns = Patterns(entries, stored.source.config_file)

    def is_excluded(name: str) -> bool:
        return any(map(patterns.match, (name, name.removeprefix("language_model."), *name.split("."))))

    config = ModelOptConfig(replace(stored.source, notes=[]))

    def build(layer: Layer) -> Fits | None:
        has_algorithm = any(map(config.algorithm, layer.parts or (layer.name,)))
        is_listed = builders.is_listed(layer, partial(_under_any_name, stored, is_excluded))
        return any_scheme if has_algorithm and not is_listed else None

    return build


def _fp8_names(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    read = fp8_format.server_names(stored) | {"group": ("weight_scale_inv",)}
    yield from fp8_format.unread_names(stored, read, Effect.UNSUPPORTED, fp8_format.TO_COMPRESSED_TENSORS)
    if split := fp8_format.wrongly_split(stored):
        yield limit("the loader reads this model's experts only as the stacks that it was published with").at(
            split
        )


def _fp8_layers(stored: Stored) -> Building:
    skipped = SkipList(ignore_entries(stored), stored.source.config_file)

    def build(layer: Layer) -> Fits | None:
        is_skipped = builders.is_listed(layer, partial(_under_any_name, stored, skipped.covers))
        return None if is_skipped or layer.kind is Kind.HEAD else any_scheme

    return build


def _awq_layers(stored: Stored) -> Building:
    return builders.awq(stored, stored.family.loader_names(ignore_entries(stored)))


def _gptq_layers(stored: Stored) -> Building:
    """Dense Linears are found by their tensors. Experts get the top-level scheme in any case."""
    build = builders.gptq(stored, lambda layer: True)
    return lambda layer: build(Layer(layer.kind, "") if layer.kind is Kind.EXPERTS else layer)


def _model_class(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config, known = stored.checkpoint.config, server(SGLang.name)
    yield from known.class_problems(stored)
    name, activation = class_of(config), text_config(config).get("hidden_act")
    if stored.family.is_known and not config.get("architectures"):
        yield limit("the config names no class, and the loader needs one", AS_PUBLISHED).at(["architectures"])
    elif name in known.silu_classes and activation not in (None, "silu"):
        message = "the loader's class for this model lacks this activation"
        yield limit(message, "Serve it with transformers.", found=activation).at(["hidden_act"])
    elif name == "Gemma2ForCausalLM" and activation != _GEMMA_ACTIVATION:
        message = f"the loader's class for this model needs this setting to be {_GEMMA_ACTIVATION}"
        yield limit(message, AS_PUBLISHED, found=activation).at(["hidden_act"])


class SGLang(Runtime):
    name = "sglang"
    release = "SGLang 1.0.1"
    cuts_layers = True
    common = Support(
        (_dense_places, weights.whole_groups),
        (
            class_list,
            _model_class,
            deepseek.routers,
            files.loads_every_file,
            spelling.whole_sizes,
            check_parallel,
        ),
    )
    formats: ClassVar = {
        "compressed-tensors": Support(
            (_compressed_tensors, weights.no_transforms),
            (
                config_groups.known_keys,
                config_groups.format_labels,
                weights.packed_zero_points,
                fused.one_global_scale,
                _look_up(_compressed_tensors_layers),
            ),
        ),
        "modelopt": Support((_modelopt,), (fused.one_global_scale, _look_up(_modelopt_layers))),
        "humming": Support(
            (humming_format.kernel_limits, humming_format.server_limits),
            (
                _humming_groups,
                humming_format.no_short_group_size,
                humming_format.no_stacked_experts,
                _look_up(builders.humming, reads_dtypes=True),
            ),
        ),
        "awq": Support((_awq,), (_look_up(_awq_layers),)),
        "gptq": Support((_gptq,), (_look_up(_gptq_layers, reads_dtypes=True),)),
        "auto-round": Support(rules=(_auto_round,)),
        "bitsandbytes": Support(),
        "fp8": Support(
            (fp8_format.server_limits,), (fp8_format.server_settings, _fp8_names, _look_up(_fp8_layers))
        ),
        "mxfp4": Support(rules=(fp8_format.all_experts_in_mxfp4,)),
        "dense": Support(),
    }

    def looked_up_names(self, model: Checkpoint) -> Mapping[str, Iterable[str]]:
        if model.format != "compressed-tensors":
            return {}
        modules = (*model.weights, *model.tensors, *stack_modules(model))
        banks = {
            module.rpartition(".experts.")[0] + ".experts" for module in modules if ".experts." in module
        }
        return {bank: bank_layer(bank).parts for bank in banks}

    def dry_load(self, stored: Stored) -> DryLoad | None:
        return server(self.name).try_config(stored, self.release) if stored.format in self.formats else None

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        size = deployment.tensor_parallel
        words = ["python", "-m", "sglang.launch_server", "--model-path", path]
        return [*words, "--tp-size", str(size)] if size > 1 else words


RUNTIME = SGLang()
