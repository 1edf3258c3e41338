"""Builds one model type on the meta device, again with each setting changed, and records what it holds."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from scripts.family_facts.tracing import Formulas, Size, Word, keys_read, traced
from scripts.tiny_models import auto_class, model_types, tiny_config

TIE = "tie_word_embeddings"
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_ABOUT_LAYERS = re.compile(r"^(?!num_hidden_layers$|\w*types$).*(layer|step|freq|period|interval)")
_KINDS = ((Conv1D, "conv1d"), (torch.nn.Linear, "linear"), (torch.nn.Embedding, "embedding"))
# Every config has these, and they do not shape a model.
_GENERAL = {*vars(transformers.PreTrainedConfig()), *dir(transformers.PreTrainedConfig)}
_GENERAL |= {*vars(transformers.GenerationConfig()), "auto_map", "gradient_checkpointing", "text_encoder"}


@dataclass(frozen=True)
class Held:
    """One tensor of a model in memory."""

    kind: str
    shape: tuple[int, ...]
    formulas: tuple[str | None, ...]
    # The classes of the modules that hold it, from the outermost.
    owners: tuple[str, ...]
    norm_offset: int | None
    tied_to: str | None


@dataclass
class Build:
    # The setting that was changed: "" for none, and "*" for many.
    changed: str
    settings: dict[str, Any]
    tensors: dict[str, Held]


@dataclass
class Survey:
    model_type: str
    architecture: str
    root: str
    head: str | None
    embedding: str
    ties_head: bool
    follows_decoder_tie: bool
    # The decoder's model type and module, if it is a model of its own.
    text_type: str | None
    text_module: str
    # Modules that have a config of their own, and its key.
    sections: dict[str, str]
    renames: list[list[str]]
    aliases: dict[str, str]
    # What the config class makes of a setting that a file leaves out.
    defaults: dict[str, Any]
    builds: list[Build] = field(default_factory=list)
    # For each name that `save_pretrained` writes: the tensor in memory, and both their shapes.
    stored: dict[str, tuple[str, tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)


def surveyed(model_type: str) -> Survey:
    """A wrapper whose decoder is surveyed on its own is built once, and not varied."""
    configs = _configs(model_type)
    config, optional = configs[0], _add_optional_towers(configs[0])
    with keys_read(type(config.get_text_config())) as read:
        model, formulas, values = _built(config, {})
    result = _described(model_type, config, model)
    result.defaults = _defaults(config.get_text_config(), read)
    norms: dict[str, int | None] = {}
    seen: set[str] = set()

    def record(changed: str, model: Any, formulas: Formulas, values: dict[str, Any]) -> None:
        tensors = _tensors(model, formulas, norms)
        new = {_INDEX.sub("#", name): name for name in tensors if _INDEX.sub("#", name) not in seen}
        result.stored |= _stored(model, list(new.values())) if new else {}
        seen.update(new)
        result.builds.append(
            Build(changed, {key: _plain(values.get(key)) for key in result.defaults}, tensors)
        )

    record("", model, formulas, values)
    for key in optional:
        lacking = copy.deepcopy(config)
        vars(lacking)[key] = None
        gone = dict(model.named_modules()).keys() - dict(_built(lacking, {})[0].named_modules()).keys()
        result.sections |= dict.fromkeys(gone, key)
    if (
        result.text_type in model_types()
        and auto_class(result.text_type) is transformers.AutoModelForCausalLM
    ):
        return result
    variants = [(config, key, {key: value}) for key, value in _changes(config, values, read, model)]
    flips = {key: not values[key] for key in read - _GENERAL - {TIE} if type(values.get(key)) is bool}
    variants += [(other, key, {}) for key, other in _derived_configs(config)]
    variants += [(config, "*", flips), *((full, "*", {}) for full in configs[1:])]
    for base, changed, changes in variants:
        # A choice of layers may need more of them than the tiny config has.
        for each in (base, *configs[1:]) if changes and _ABOUT_LAYERS.search(changed) else (base,):
            with suppress(Exception):  # most values make no model, and each fails in its own way
                record(changed, *_built(each, changes))
                break
    return result


def _derived_configs(config: Any) -> Iterator[tuple[str, Any]]:
    """Configs with one setting changed from which the class derives others, such as each layer's kind."""
    text = config.get_text_config()
    section = next((key for key in config.sub_configs if getattr(config, key, None) is text), None)
    with suppress(Exception):  # then there is no tiny config to vary
        usual = tiny_config(text.model_type).to_dict()
        for key in sorted(usual.keys() - _GENERAL - {TIE}):
            value = usual[key]
            is_count = (value is None or type(value) is int) and _ABOUT_LAYERS.search(key)
            for other in (
                [not value] if type(value) is bool else sorted({0, 1, 2} - {value}) if is_count else ()
            ):
                with suppress(Exception):
                    varied = tiny_config(text.model_type, **{key: other})
                    if varied.to_dict() != usual | {key: other}:
                        whole = copy.deepcopy(config)
                        vars(whole).update({section: varied} if section else {})
                        yield key, whole if section else varied


def _configs(model_type: str) -> list[Any]:
    """The tiny config and the full-sized one, as far as they make a model."""
    configs, error = [], None
    for make in (tiny_config, transformers.AutoConfig.for_model):
        try:
            config = make(model_type)
            if not configs:
                _built(config, {})
            configs.append(config)
        except Exception as failure:
            error = failure
    if not configs:
        raise ValueError(f"{type(error).__name__}: {error}")
    return configs


def _add_optional_towers(config: Any) -> list[str]:
    """Fills in the sections that the default config leaves out, and names them."""
    absent = {key: kind for key, kind in config.sub_configs.items() if getattr(config, key, None) is None}
    added = {key: kind() for key, kind in absent.items() if kind is not transformers.AutoConfig}
    vars(config).update(added)
    return list(added)


def _built(config: Any, changes: dict[str, Any]) -> tuple[Any, Formulas, dict[str, Any]]:
    config = copy.deepcopy(config)
    # Past the config's validation, which would refuse what is only inconsistent with another setting.
    values = vars(config.get_text_config())
    values |= changes
    values |= {key: traced(key, value) for key, value in values.items() if key not in _GENERAL}
    with torch.device("meta"), Formulas() as formulas:
        model = auto_class(config.model_type).from_config(config, attn_implementation="eager")
    return model, formulas, values


def _changes(config: Any, values: dict[str, Any], read: set[str], model: Any) -> Iterator[tuple[str, Any]]:
    text = config.get_text_config()
    nullable = {each.name for each in dataclasses.fields(text) if "None" in str(each.type)}
    lengths = {len(module) for module in model.modules() if isinstance(module, torch.nn.ModuleList)}
    for key in sorted(read - _GENERAL - {TIE}):
        value = values.get(key)
        others: list[Any] = []
        if (
            (key.startswith("_") and not isinstance(value, bool))
            or key.endswith("token_id")
            or hasattr(type(text), key) > (key in values)
        ):
            continue
        if value is None:
            others = [64, [0]]
        elif isinstance(value, bool):
            others = [not value]
        elif isinstance(value, Size):
            others = [0, 2 * int(value) or 2] if value.was_tested else []
            others += [int(value) - 1] * (int(value) in lengths) + [None] * (key in nullable)
        elif isinstance(value, Word) and value.rivals:
            others = sorted((value.rivals | {"other"}) - {_plain(value)})
        elif isinstance(value, list) and all(isinstance(entry, Word) for entry in value) and value:
            kinds = {kind for entry in value for kind in (*entry.rivals, _plain(entry))}
            # A class may test only for "sparse", and default to it throughout.
            kinds |= {"dense"} if "sparse" in kinds else set()
            others = [[kind] * len(value) for kind in sorted(kinds)]
        elif isinstance(value, list) and all(isinstance(entry, int) for entry in value):
            others = [[], [0], [0] * len(value), [1] * len(value)]
        yield from ((key, other) for other in others if other != _plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    if isinstance(value, str):
        return "".join(value)
    return int(value) if isinstance(value, Size) else value if isinstance(value, int | None) else "..."


def _described(model_type: str, config: Any, model: Any) -> Survey:
    text = config.get_text_config()
    names = {module: name for name, module in reversed(list(model.named_modules()))}
    by_class = {type(getattr(config, key, None)): key for key in config.sub_configs}
    parts = {name: type(getattr(module, "config", None)) for module, name in names.items()}
    decoders = [name for name, kind in parts.items() if kind is type(text)] if text is not config else [""]
    return Survey(
        model_type,
        type(model).__name__,
        model.base_model_prefix,
        names.get(model.get_output_embeddings()),
        names.get(_embedding(model, model.get_submodule(min(decoders, key=len, default=""))), ""),
        bool(getattr(config, TIE, False)),
        text is not config and _follows_decoder_tie(config),
        None if text is config else text.model_type,
        min(decoders, key=len, default=""),
        {
            name: by_class[kind]
            for name, kind in parts.items()
            if kind in by_class.keys() - {type(text), type(None)}
        },
        _renames(model),
        dict(text.attribute_map),
        {},
    )


def _embedding(model: Any, decoder: Any) -> Any:
    """An encoder-decoder model names its encoder's."""
    return (decoder if model.config.is_encoder_decoder else model).get_input_embeddings()


def _follows_decoder_tie(config: Any) -> bool:
    """Whether a file that ties the head only in the decoder's section has it tied."""
    values = config.to_dict()
    for key in config.sub_configs:
        if getattr(config, key, None) is config.get_text_config():
            values[key][TIE] = True
    return bool(type(config).from_dict(values | {TIE: False}).tie_word_embeddings)


def _defaults(text: Any, read: set[str]) -> dict[str, Any]:
    defaults = dict.fromkeys(read) | {each.name: _plain(each.default) for each in dataclasses.fields(text)}
    if defaults.get("head_dim", 0) is None:
        with suppress(Exception):  # the class may need more than these two
            sizes = {
                "hidden_size": Size(4096, "hidden_size"),
                "num_attention_heads": Size(32, "num_attention_heads"),
            }
            defaults["head_dim"] = type(text)(**sizes).head_dim.formula
    return defaults


def _renames(model: Any) -> list[list[str]]:
    """Each as a pattern, its replacement and the module within which it applies."""
    return [
        [source, rule.target_patterns[0], *([] if rule.scope_prefix is None else [rule.scope_prefix])]
        for rule in get_model_conversion_mapping(model, add_legacy=False)
        if type(rule) in (loading.WeightRenaming, loading.PrefixChange)
        for source in rule.source_patterns
    ]


def _tensors(model: Any, formulas: Formulas, norms: dict[str, int | None]) -> dict[str, Held]:
    modules = dict(model.named_modules(remove_duplicate=False))
    tensors, first_names = {}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path = name.split(".")
        owners = [modules[".".join(path[:length])] for length in range(1, len(path))]
        owner = owners[-1] if owners else model
        kind = next((kind for base, kind in _KINDS if isinstance(owner, base)), "other")
        is_norm = "norm" in type(owner).__name__.lower() and path[-1] == "weight"
        first = first_names.setdefault(tensor, name)
        tensors[name] = Held(
            "norm" if is_norm else kind if isinstance(tensor, torch.nn.Parameter) else "buffer",
            tuple(tensor.shape),
            formulas.of(tensor),
            tuple(type(each).__name__ for each in owners),
            _norm_offset(owner, norms) if is_norm else None,
            model.all_tied_weights_keys.get(name) or (first if first != name else None),
        )
    return tensors


def _norm_offset(norm: Any, known: dict[str, int | None]) -> int | None:
    """Found by running it: outputs for the weights 1 and 2 are as `offset + 1` to `offset + 2`."""
    key = repr((type(norm), [value for value in vars(norm).values() if isinstance(value, bool | str)]))
    if key not in known:
        known[key] = None
        real = copy.deepcopy(norm).to_empty(device="cpu").requires_grad_(False).float()
        inputs = torch.linspace(1, 2, real.weight.numel()).reshape(1, 1, *real.weight.shape)
        for arguments in ((inputs,), (inputs, inputs)):  # a gated norm takes two
            with suppress(Exception):
                sizes = []
                for weight in (1, 2):
                    for name, parameter in real.named_parameters():
                        parameter.fill_(weight if name == "weight" else 0)
                    sizes.append(float(real(*arguments).abs().sum()))
                known[key] = {2.0: 0, 1.5: 1}.get(round(sizes[1] / sizes[0], 2))
                break
    return known[key]


def _stored(model: Any, names: list[str]) -> dict[str, tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """How these tensors are saved. The rest of their layers goes along, since some are saved together."""
    rules = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    layers = tuple(name[: index.end() + 1] if (index := _INDEX.search(name)) else name for name in names)
    state = model.state_dict()
    saved = loading.revert_weight_conversion(model, {k: v for k, v in state.items() if k.startswith(layers)})
    found = {}
    for name, tensor in saved.items():
        held = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)[0]
        # transformers keeps a name that fits the model if its renames would spoil it.
        if (held := held if held in state else name) in state:
            found[name] = held, tuple(tensor.shape), tuple(state[held].shape)
    return found
