"""The models that vLLM and SGLang have code for. Both try any other through transformers' own classes.

`servers.json` is recorded from their registries by `python -m tests.conformance.record_servers`.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from weighbridge.ir.checkpoint import Json
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import DryLoad
from weighbridge.runtimes.problems import Problem, limit, unknown
from weighbridge.runtimes.stored import Stored

AS_PUBLISHED = "Copy it from the config that the model was published with."


@dataclass(frozen=True)
class Server:
    classes: list[str]
    # The model types whose configs it does not leave to transformers alone.
    config_types: list[str]
    # Those of its classes for which it runs transformers' code.
    borrowed_classes: list[str] = field(default_factory=list)
    dropped_classes: list[str] = field(default_factory=list)
    # The classes that raise on any other activation. vLLM's are in its record of architectures.
    silu_classes: list[str] = field(default_factory=list)
    # For a class that it lacks, it takes transformers' class of that name, and not the model type's.
    falls_back_by_class: bool = False

    def has_own_code(self, config: Json) -> bool:
        name = class_of(config)
        return name in self.classes and name not in self.borrowed_classes

    def class_problems(self, stored: Stored) -> Iterator[Problem]:
        """For an architecture whose load was not recorded."""
        config = stored.checkpoint.config
        name = class_of(config)
        if name is None or name in self.classes:
            return
        if name in self.dropped_classes:
            yield limit("the loader no longer has this architecture", "Use an older release.", found=name)
        elif config.get("is_encoder_decoder"):
            message = "the loader has no class for this model, and takes no encoder-decoder from transformers"
            yield limit(message, "Serve it with transformers.", found=name)
        else:
            yield unknown(
                "the loader has no class for this model, and may not manage with transformers'", name
            )

    def try_config(self, stored: Stored, release: str) -> DryLoad:
        from weighbridge.runtimes.transformers.config_trial import try_config  # it imports torch

        return try_config(stored, self, release)


def class_list(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    named = stored.checkpoint.config.get("architectures") or []
    if not (isinstance(named, list) and all(isinstance(name, str) for name in named)):
        yield limit("the loader wants a list of class names", AS_PUBLISHED, found=json.dumps(named)).at(
            ["architectures"]
        )


def class_of(config: Json) -> str | None:
    named = config.get("architectures")
    return str(named[0]) if isinstance(named, list) and named else None


@cache
def server(name: str) -> Server:
    return Server(**json.loads((files(__package__) / "servers.json").read_bytes())[name])
