"""From many builds of a model type to its entry: only what held in all of them is promised."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

from scripts.family_facts.probing import Held, Survey
from weighbridge.families import name_rules
from weighbridge.families.entries import Role
from weighbridge.families.spelling import Spelling
from weighbridge.ir.name_order import template

_LAYER = re.compile(r"(.+?)\.(\d+)\.")
_CLASS_ROLES = (
    (Role.ROUTER, re.compile(r"(Router|Gating|Mo[eE]Gate)$")),
    (Role.ATTENTION, re.compile(r"(Attention|Attn|Mixer|DeltaNet|ShortConv|RecurrentBlock|MLA)$")),
    (Role.MLP, re.compile(r"(MLP|Mlp|FeedForward|FFN|Intermediate|(?<!Self)Output)$")),
)
_LONGEST_FORMULA = 90
# A build's number, and a layer of it or None.
Place = tuple[int, int | None]
Groups = dict[tuple[str | None, frozenset[Place]], list[str]]


def _as_pattern(source: str) -> str:
    """transformers takes `*.` for any part of a name, and ends a pattern where a word ends."""
    return source.replace("*.", r".*\.") + (r"\b" if source[-1].isalnum() else "")


def _tail(name: str) -> str:
    return name.partition(".#.")[2] or name


class Derivation:
    def __init__(self, survey: Survey) -> None:
        self.survey, self._builds = survey, survey.builds
        self._renames = [[_as_pattern(source), *rest] for source, *rest in survey.renames]
        self.spelling = Spelling([survey.root], self._renames)
        self.towers = self._towers()
        # Every tensor of the decoder and the head, by its name in memory.
        self._seen: dict[str, list[tuple[int, str, Held]]] = defaultdict(list)
        for number, build in enumerate(self._builds):
            for name, held in build.tensors.items():
                if not self._tower_of(name):
                    self._seen[template(name)].append((number, name, held))
        self._layers = self._find_layers()
        self.stacks = {stack: key for stack in self._layers if (key := self._depth_key(stack))}
        self._tied = {
            template(name)
            for seen in self._seen.values()
            for _, own, held in seen
            for name in ((own, held.tied_to) if held.tied_to else ())
        }

    def whole(self) -> dict[str, Any]:
        """What belongs to the model as a whole, whichever decoder it has."""
        survey, names = self.survey, self._builds[0].tensors
        heads = [name for name, (held, *_) in survey.stored.items() if held == f"{survey.head}.weight"]
        outside = {name.partition(".")[0] for name in names} - {survey.root}
        return {
            "architecture": survey.architecture,
            "root": survey.root,
            "is_rooted": any(name.startswith(f"{survey.root}.") for name in names)
            and not any(
                self._tower_of(f"{name}.") or name == survey.text_module.partition(".")[0] for name in outside
            ),
            "head": heads[0].removesuffix(".weight") if heads else survey.head or "",
            "ties_head": survey.ties_head,
            # A head inside the decoder goes by the decoder's config.
            "follows_decoder_tie": survey.follows_decoder_tie
            or f"{survey.head}".startswith(f"{survey.text_module}."),
            "renames": self._renames,
            "towers": {
                self.spelling.unwrapped(tower): section
                for tower, section in self.towers.items()
                if section
                or any(
                    len(held.shape) > 1 and f"{name}.".startswith(f"{tower}.") for name, held in names.items()
                )
            },
        }

    def misnamed_in_towers(self) -> dict[str, dict[str, Any]]:
        """The towers' modules are not listed, but for those whose kind the name rules would mistake."""
        return {
            template(self.spelling.unwrapped(module)): {
                "kind": held.kind,
                "role": Role.TOWER,
                "when": "maybe",
            }
            for name, held in self._builds[0].tensors.items()
            if self._tower_of(name)
            and (module := name.removesuffix(".weight")) != name
            and len(held.shape) == 2
            if (held.kind == "embedding") != name_rules.is_embedding(module)
        }

    def decoder(self) -> dict[str, Any]:
        parts = self._parts()
        if not self.stacks or self.spelling.unwrapped(self.survey.embedding) not in parts:
            raise ValueError("it has no embedding with a stack of layers after it")
        words = set(
            re.findall(
                r"\w+", str([[part.get(key) for key in ("shape", "when", "bias")] for part in parts.values()])
            )
        )
        words |= {*self.stacks.values()}
        return {
            "embedding": self.spelling.unwrapped(self.survey.embedding),
            "stacks": {self.spelling.unwrapped(stack): key for stack, key in self.stacks.items()},
            "layers_need": self._roles_of_every_layer(),
            "aliases": {alias: key for alias, key in sorted(self.survey.aliases.items()) if key in words},
            "defaults": {
                key: value
                for key, value in sorted(self.survey.defaults.items())
                if key in words
                and (isinstance(value, bool) or (key == "head_dim" and value not in (None, "...")))
            },
            "parts": parts,
        }

    def _towers(self) -> dict[str, str]:
        survey, towers = self.survey, {}
        for name in self._builds[0].tensors:
            path = name.removesuffix(".weight").removesuffix(".bias").split(".")
            prefixes = [".".join(path[:length]) for length in range(1, len(path) + 1)]
            if survey.text_module:
                apart = [
                    prefix for prefix in prefixes if not f"{survey.text_module}.".startswith(f"{prefix}.")
                ]
                is_text = survey.text_module in prefixes or f"{survey.head}.".startswith(f"{apart[0]}.")
                tower = None if is_text else apart[0]
            else:
                tower = next(filter(survey.sections.get, prefixes), None)
            if tower and tower not in towers:
                inside = [
                    key for module, key in survey.sections.items() if f"{module}.".startswith(f"{tower}.")
                ]
                towers[tower] = min(inside, default="")
        return towers

    def _tower_of(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{tower}.") for tower in self.towers)

    def _find_layers(self) -> dict[str, set[Place]]:
        layers: dict[str, set[Place]] = defaultdict(set)
        for seen in self._seen.values():
            for number, name, _ in seen:
                if match := _LAYER.match(name):
                    layers[match[1]].add((number, int(match[2])))
        return layers

    def _depth_key(self, stack: str) -> str | None:
        """The setting that gave the stack's length in every build, but where a list of layers was shorter."""
        lengths: dict[int, int] = defaultdict(int)
        for number, layer in self._layers[stack]:
            lengths[number] = max(lengths[number], layer + 1)
        keys = [
            key
            for key in sorted(self._builds[0].settings, key=lambda key: (key != "num_hidden_layers", key))
            if re.search("layer|block|depth", key)
            if all(
                (len(value) if isinstance(value := self._builds[number].settings[key], list) else value)
                == length
                for number, length in lengths.items()
            )
        ]
        return min(keys, key=lambda key: isinstance(self._builds[0].settings[key], list), default=None)

    def _stack_of(self, name: str) -> str | None:
        return stack if (stack := name.partition(".#.")[0]) in self.stacks else None

    def _places(self, held_as: str) -> frozenset[Place]:
        is_in_layer = self._stack_of(held_as)
        return frozenset(
            (number, int(_LAYER.match(name)[2]) if is_in_layer else None)
            for number, name, _ in self._seen.get(held_as, ())
        )

    def _condition(self, places: frozenset[Place], among: Iterable[Place]) -> str | None:
        if places == (everywhere := set(among)):
            return "always"
        holding, possible = {number for number, _ in places}, {number for number, _ in everywhere}
        # The switches that bring or remove it when flipped alone, each with the value that brings it.
        switches = {
            build.changed: bool(build.settings[build.changed]) == (number in holding)
            for number, build in enumerate(self._builds)
            if isinstance(self.survey.defaults.get(build.changed), bool)
            if number in possible and (number in holding) != (0 in holding)
        }
        # The fewest switches that explain it.
        for keys in (*combinations(switches, 1), *combinations(switches, 2), *combinations(switches, 3)):
            if places == {
                place
                for place in everywhere
                if all(bool(self._builds[place[0]].settings[key]) == switches[key] for key in keys)
            }:
                return " and ".join(f"{'if' if switches[key] else 'unless'} {key}" for key in keys)
        return None

    def _parts(self) -> dict[str, dict[str, Any]]:
        parts: dict[str, dict[str, Any]] = {}
        groups: Groups = defaultdict(list)
        for name, (held_name, shape, held_shape) in self._stored_in_order():
            held_as = template(held_name)
            key = self._own_key(held_as) if name == held_name else template(self.spelling.key(name))
            if held_as not in self._seen or key in parts or self._is_bias(held_as):
                continue
            stack, places = self._stack_of(held_as), self._places(held_as)
            part = parts[key] = self._described(held_as, shape)
            is_converted = key != self._own_key(held_as) or shape != held_shape
            part["shape"] = self._shape(held_as, shape, held_shape, is_converted)
            everywhere = self._everywhere(stack)
            is_end = held_name in (f"{self.survey.embedding}.weight", f"{self.survey.head}.weight")
            is_elsewhere = stack and not key.startswith(f"{self.spelling.unwrapped(stack)}.#.")
            if (
                (held_as in self._tied and not is_end)
                or is_elsewhere
                or (not stack and self._is_in_odd_stack(key))
            ):
                part["when"] = "maybe"
            elif self._is_on_top(held_name):
                part["when"] = "on top" if places == everywhere else "maybe"
            elif condition := self._condition(places, everywhere):
                part["when"] = condition
            else:
                groups[stack, places].append(key)
            part |= {"bias": self._bias(held_as, places), "converted": is_converted}
            saved = template(name).removesuffix(".weight")
            saved_as = _tail(saved) if stack else ".".join(saved.split(".")[-1 - key.count(".") :])
            part["saved_as"] = None if saved_as in (key, _tail(key)) else saved_as
        for key, condition in self._group_conditions(groups):
            parts[key]["when"] = condition
        for held_as, seen in self._seen.items():
            if not self._is_bias(held_as):
                part = self._described(held_as, seen[0][2].shape) | {"when": "loaded", "bias": "maybe"}
                parts.setdefault(self._own_key(held_as), part)
        return parts

    def _group_conditions(self, groups: Groups) -> Iterator[tuple[str, str]]:
        """Parts that came and went together. Of two groups that took turns, one is `without` the other."""
        earlier: Groups = {}
        for (stack, places), members in groups.items():
            rival = earlier.get((stack, frozenset(self._everywhere(stack) - places)))
            earlier[stack, places] = members
            condition = f"without {_tail(rival[0])}" if rival else f"with {_tail(members[0])}"
            yield from ((key, condition if rival or len(members) > 1 else "maybe") for key in members)

    def _everywhere(self, stack: str | None) -> set[Place]:
        return self._layers[stack] if stack else {(number, None) for number in range(len(self._builds))}

    def _stored_in_order(self) -> list[tuple[str, Any]]:
        order = {name: place for place, name in enumerate(self._seen)}
        return sorted(
            self.survey.stored.items(), key=lambda item: (order.get(template(item[1][0]), 0), item[0])
        )

    def _own_key(self, held_as: str) -> str:
        return self.spelling.unwrapped(held_as).removesuffix(".weight")

    def _is_bias(self, held_as: str) -> bool:
        return held_as.endswith(".bias") and f"{held_as.removesuffix('.bias')}.weight" in self._seen

    def _is_on_top(self, held_name: str) -> bool:
        """The head, and what else only this class has."""
        base = self.survey.text_module or self.survey.root
        return held_name == f"{self.survey.head}.weight" or (
            self.survey.embedding.startswith(f"{base}.") and not held_name.startswith(f"{base}.")
        )

    def _is_in_odd_stack(self, key: str) -> bool:
        return key.partition(".#.")[0] in map(self.spelling.unwrapped, self.stacks)

    def _described(self, held_as: str, stored_shape: tuple[int, ...]) -> dict[str, Any]:
        # A Sequential's modules share a template, and its Linears matter most.
        held = max((held for *_, held in self._seen[held_as]), key=lambda held: held.kind == "linear")
        role, offsets = self._role(held_as, held), {held.norm_offset for *_, held in self._seen[held_as]}
        is_matrix = len(stored_shape) == 2 and (held_as.endswith(".weight") or len(held.shape) == 3)
        kind = held.kind if is_matrix or held.kind in ("norm", "buffer") else "other"
        kind = "linear" if role is Role.EXPERT and is_matrix and len(held.shape) == 3 else kind
        return {"kind": kind, "role": role, "offset": offsets.pop() if len(offsets) == 1 else None}

    def _role(self, held_as: str, held: Held) -> Role:
        module = held_as.removesuffix(".weight")
        named = name_rules.role(self.spelling.unwrapped(module))
        if module == self.survey.head or held.kind == "embedding":
            return Role.HEAD if module == self.survey.head else Role.EMBEDDING
        if held.kind == "norm" or not self._stack_of(held_as):
            return Role.OTHER
        is_wide = "intermediate" in str(held.formulas[:1]) and len(held.shape) == 2
        if (
            len(held.shape) == 3 and "Experts" in held.owners[-1] and "shared" not in module
        ) or named is Role.EXPERT:
            return Role.EXPERT
        if named is Role.ROUTER and not is_wide and len(held.shape) < 3:
            return Role.ROUTER
        by_class = (
            role for owner in held.owners[::-1] for role, pattern in _CLASS_ROLES if pattern.search(owner)
        )
        return next(by_class, named if named in (Role.ATTENTION, Role.MLP) else Role.OTHER)

    def _bias(self, held_as: str, places: frozenset[Place]) -> str:
        name = f"{held_as.removesuffix('.weight')}.bias"
        if not held_as.endswith(".weight") or name not in self._seen:
            return "never"
        return "maybe" if name in self._tied else self._condition(self._places(name), places) or "maybe"

    def _shape(
        self, held_as: str, shape: tuple[int, ...], held_shape: tuple[int, ...], is_converted: bool
    ) -> str:
        if len({len(held.shape) for *_, held in self._seen[held_as]}) > 1:
            return ""
        axes = [self._axis(held_as, axis) for axis in range(len(held_shape))]
        if len(shape) == 2 and len(held_shape) == 3 and shape[1] == held_shape[2]:  # one expert of a stack
            is_half = 2 * shape[0] == held_shape[1] and re.fullmatch(r"2\*\w+|\w+\*2", axes[1])
            rows = axes[1].removeprefix("2*").removesuffix("*2") if is_half else "?"
            axes = [axes[1] if shape[0] == held_shape[1] else rows, axes[2]]
        elif is_converted:
            return ""
        return ", ".join(axes) if set(axes) - {"?"} else ""

    def _axis(self, held_as: str, axis: int) -> str:
        """Its formulas, unless two settings change them: no build has shown what both do together."""
        formulas: list[str | None] = []
        causes = []
        for number, _, held in self._seen[held_as]:
            if held.formulas[axis] not in formulas:
                formulas.append(held.formulas[axis])
                causes.append(self._builds[number].changed)
        others = set(causes[1:])
        if None in formulas or len(others) > 1 or "*" in others or max(map(len, formulas)) > _LONGEST_FORMULA:
            return "?"
        cause = others.pop() if others else ""
        using = [formula for formula in formulas if cause in re.findall(r"\w+", formula)]
        if (
            len(formulas) == 2
            and len(using) == 1
            and (cause == "head_dim" or self.survey.defaults[cause] is None)
        ):
            return " else ".join(sorted(formulas, key=lambda formula: formula not in using))
        return " or ".join(formulas)

    def _roles_of_every_layer(self) -> list[str]:
        if len(self.stacks) != 1:
            return []
        found: dict[Role, set[Place]] = defaultdict(set)
        for held_as, seen in self._seen.items():
            role = self._role(held_as, seen[0][2])
            found[Role.MLP if role is Role.EXPERT else role] |= self._places(held_as)
        return [
            role
            for role in (Role.ATTENTION, Role.MLP)
            if found[role] == self._layers[next(iter(self.stacks))]
        ]
