"""Choosing, for modules that must share a scheme, one that the target holds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from weighbridge.converters.candidates import code_keeping, nearest_first, spellings
from weighbridge.converters.reach import Reachable, Reached, adopt, as_integers
from weighbridge.formats.adapter import Adapter, Site, Target
from weighbridge.ir.modules import expert_bank, fused_name
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.weight import Weight

Uses = frozenset[tuple[Scheme, Site]]


class Fitter:
    """Answers are cached by scheme and shape: a model has thousands of modules, and few kinds of them."""

    def __init__(self, adapter: Adapter, target: Target, narrow: bool, symmetric: bool) -> None:
        self.adapter, self.target, self._narrow = adapter, target, narrow
        self._symmetric = symmetric
        self._objection = cache(self._find_objection)
        self._offers = cache(self._find_offers)

    def site(self, module: str, shape: tuple[int, ...]) -> Site:
        return Site(
            shape[0], shape[1], self.target, fused_name(module) is not None, expert_bank(module) is not None
        )

    def reachable(self, weight: Weight) -> Reachable:
        if weight.codebook is not None and self.objection(
            weight.scheme, [self.site(weight.name, weight.shape)]
        ):
            weight = as_integers(weight)
        return Reachable(weight, self.adapter, self.target)

    def objection(self, scheme: Scheme, sites: Iterable[Site]) -> str | None:
        return next(filter(None, (self._objection(scheme, site) for site in sites)), None)

    def activation_objection(self, scheme: Scheme) -> str | None:
        has_some = scheme.activations or scheme.output_activations
        return self.adapter.activation_objection(scheme) if has_some else None

    def keep_codes(self, members: Sequence[Reachable]) -> list[Reached] | None:
        """The members in the best scheme that holds all their codes, if there is one."""
        uses = frozenset(
            (member.weight.scheme, self.site(member.weight.name, member.weight.shape)) for member in members
        )
        for variants in self._offers(uses):
            best: tuple[float, list[Reached]] | None = None
            for template in variants:
                if reached := _reach_all(members, template):
                    bound = max(result.bound for result in reached)
                    best = (bound, reached) if best is None or bound < best[0] else best
                    if bound == 0:
                        break
            if best is not None:
                return best[1]
        return None

    def why_not(self, members: Sequence[Reachable]) -> tuple[str, str]:
        """The module that stands in the way of keeping the codes, and the reason."""
        for member in members:
            weight = member.weight
            if self.keep_codes([member]) is None:
                site = self.site(weight.name, weight.shape)
                return weight.name, self.objection(
                    weight.scheme, [site]
                ) or "its scales do not fit the target's dtype"
        schemes = " and ".join(sorted({str(member.weight.scheme) for member in members})[:3])
        scope = "the whole model" if self.adapter.sharing == "model" else "layers that servers fuse"
        return members[
            0
        ].weight.name, f"{self.adapter.name} needs one scheme for {scope}, and none holds {schemes}"

    def spell(self, scheme: Scheme, sites: Iterable[Site]) -> Scheme | None:
        """A scheme for new codes, as the target stores it."""
        distinct = set(sites)
        return next(
            (way for way in spellings(scheme, self.target.dtype) if not self.objection(way, distinct)), None
        )

    def nearest(self, members: Sequence[Reachable]) -> Scheme | None:
        """The scheme for new codes. Of those with the nearest width, the one that most members already fit."""
        source = max((member.weight.scheme for member in members), key=lambda scheme: scheme.element.bits)
        sites = {self.site(member.weight.name, member.weight.shape) for member in members}
        held = self._held_near(source, sites)
        alike = [scheme for scheme in held if scheme.element == held[0].element]
        if len(members) == 1:
            return next(iter(alike), None)
        return max(
            alike, key=lambda scheme: sum(bool(reach_exactly(m, scheme)) for m in members), default=None
        )

    def nearest_to(self, scheme: Scheme, sites: set[Site]) -> Scheme | None:
        return next(iter(self._held_near(scheme, sites)), None)

    def why_not_new(self, scheme: Scheme, site: Site) -> str:
        """The objection that remains under the most fitting scale dtype."""
        reasons = [self._objection(way, site) for way in spellings(scheme, self.target.dtype)]
        return next(
            (reason for reason in reasons if reason and "scale" not in reason),
            reasons[0] or "no scheme fits all layers",
        )

    def _held_near(self, source: Scheme, sites: set[Site]) -> list[Scheme]:
        return [scheme for option in nearest_first(source) if (scheme := self.spell(option, sites))]

    def _find_objection(self, scheme: Scheme, site: Site) -> str | None:
        if self._symmetric and scheme.zero:
            return "it needs zero points, and --symmetric forbids them"
        return self.adapter.objection(scheme, site)

    def _find_offers(self, uses: Uses) -> list[list[Scheme]]:
        sources = {scheme for scheme, _ in uses}
        if (
            self.adapter.sharing == "fused"
            and len({(s.input_transform, s.output_transform) for s in sources}) > 1
        ):
            return []
        offers = []
        for variants in code_keeping(
            sources, self.target.dtype, self._narrow, any(site.expert for _, site in uses)
        ):
            held = [
                way for way in variants if not any(self._objection(adopt(way, s), site) for s, site in uses)
            ]
            if held:
                offers.append(held)
        # Of the schemes with the source's kind of element, those that also keep its activations come first.
        elements = {scheme.element for scheme in sources}

        def rank(variants: list[Scheme]) -> bool:
            element = variants[0].element
            widened = element.kind != "int" and element not in elements
            return widened or any(self.activation_objection(adopt(variants[0], source)) for source in sources)

        return sorted(offers, key=rank)


def reach_exactly(member: Reachable, scheme: Scheme) -> Reached | None:
    """The member in the very scheme that new codes would get, its activations aside."""
    reached = member.reach(scheme)
    bare = replace(scheme, activations=None, output_activations=None)
    return (
        reached
        if reached and replace(reached.weight.scheme, activations=None, output_activations=None) == bare
        else None
    )


def _reach_all(members: Sequence[Reachable], template: Scheme) -> list[Reached] | None:
    results = []
    for member in members:
        if (reached := member.reach(template)) is None:
            return None
        results.append(reached)
    return results
