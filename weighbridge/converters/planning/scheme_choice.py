"""Choosing, for modules that must share a scheme, one that the target holds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import tee

from weighbridge.converters.planning.candidates import code_keeping, nearest_first, spellings
from weighbridge.converters.planning.exact_moves import Reachable, Reached, adopt, as_integers
from weighbridge.converters.planning.runtime_limits import RuntimeLimits
from weighbridge.families import Family
from weighbridge.formats.adapter import Adapter, Site, Target
from weighbridge.ir.name_order import first_of_its_kind
from weighbridge.ir.scheme import Scheme, changed_scheme, integer
from weighbridge.ir.weight import Weight

Uses = frozenset[tuple[Scheme, Site]]
# A length that every group, block and packed word divides.
_ROOMY = 3 << 14


class Fitter:
    """Answers are cached by scheme and shape: a model has thousands of modules, and few kinds of them."""

    def __init__(
        self,
        adapter: Adapter,
        target: Target,
        family: Family,
        narrow: bool,
        symmetric: bool,
        limits: RuntimeLimits | None,
    ) -> None:
        self.adapter, self.target, self._narrow = adapter, target, narrow
        self._family, self._symmetric, self._limits = family, symmetric, limits
        self._site = cache(lambda shape, *place: Site(shape[0], shape[1], target, *place))
        self._objection = cache(self._find_objection)
        self._offers = cache(lambda uses: tee(self._find_offers(uses), 1)[0])
        self._fits_alone: dict[str, bool] = {}
        self._spelling = cache(self._find_spelling)
        self._held_near = cache(self._find_held_near)

    def site(self, module: str, shape: tuple[int, ...]) -> Site:
        return self._site(
            shape,
            self._family.fused_name(module) is not None,
            self._family.expert_bank(module) is not None,
            first_of_its_kind(module) if self._limits else "",
        )

    def reachable(self, weight: Weight) -> Reachable:
        if weight.codebook is not None and self.objection(
            weight.scheme, [self.site(weight.name, weight.shape)]
        ):
            weight = as_integers(weight)
        return Reachable(weight, self.adapter, self.target)

    def objection(self, scheme: Scheme, sites: Iterable[Site]) -> str | None:
        return next(filter(None, (self._objection(scheme, site) for site in sites)), None)

    def activation_objection(self, scheme: Scheme, site: Site | None = None) -> str | None:
        """The format's, and at a site also the runtime's."""
        if not (scheme.activations or scheme.output_activations):
            return None
        objection = self.adapter.activation_objection(scheme)
        return objection or (self.runtime_objection(scheme, site) if site else None)

    def runtime_objection(self, scheme: Scheme, site: Site) -> str | None:
        if self._limits is None:
            return None
        return self._limits.objection(scheme, site.module, (site.rows, site.columns))

    def keep_codes(self, members: Sequence[Reachable]) -> list[Reached] | None:
        """The members in the best scheme that holds all their codes, if there is one."""
        uses = frozenset(
            (member.weight.scheme, self.site(member.weight.name, member.weight.shape)) for member in members
        )
        # Most offers of a format that narrows have too few bits, which one look at the codes shows.
        too_few = 0
        # The cached iterator stays at its start, and keeps what its copies have drawn.
        for variants in tee(self._offers(uses))[1]:
            bits = variants[0].element.bits
            if bits <= too_few or any(member.needs_more_bits_than(bits) for member in members):
                too_few = max(too_few, bits)
                continue
            best, least = None, math.inf
            for template in variants:
                if reached := _reach_all(members, template, least):
                    best, least = reached, max(result.bound for result in reached)
                    if least == 0:
                        break
            if best is not None:
                return best
        return None

    def fits_alone(self, member: Reachable) -> bool:
        name = member.weight.name
        if name not in self._fits_alone:
            self._fits_alone[name] = self.keep_codes([member]) is not None
        return self._fits_alone[name]

    def obstacles(self, members: Sequence[Reachable]) -> dict[str, str]:
        """The modules that stand in the way of keeping the members' codes, each with the reason."""
        found = {}
        for member in members:
            if not self.fits_alone(member):
                weight = member.weight
                objection = self.objection(weight.scheme, [self.site(weight.name, weight.shape)])
                found[weight.name] = objection or "its scales do not fit the target's dtype"
        if found:
            return found
        schemes = " and ".join(sorted(map(str, {member.weight.scheme for member in members}))[:3])
        scope = "the whole model" if self.adapter.sharing == "model" else "layers that servers fuse"
        reason = f"{self.adapter.name} needs one scheme for {scope}, and none holds {schemes}"
        return {member.weight.name: reason for member in members}

    def spell(self, scheme: Scheme, sites: Iterable[Site]) -> Scheme | None:
        """A scheme for new codes, as the target stores it."""
        return self._spelling(scheme, frozenset(sites))

    def nearest(self, members: Sequence[Reachable]) -> Scheme | None:
        """The scheme for new codes: of those with the nearest width, the one that most members fit."""
        source = max((member.weight.scheme for member in members), key=lambda scheme: scheme.element.bits)
        held = self._held_near(source, frozenset(self.site(m.weight.name, m.weight.shape) for m in members))
        alike = [scheme for scheme in held if scheme.element == held[0].element]
        # A member that fits no scheme at all has no say, and need not be tried against each.
        voters = [member for member in members if len(members) > 1 and self.fits_alone(member)]
        return max(
            alike, key=lambda scheme: sum(bool(reach_exactly(m, scheme)) for m in voters), default=None
        )

    def nearest_to(self, scheme: Scheme, sites: Iterable[Site]) -> Scheme | None:
        return next(iter(self._held_near(scheme, frozenset(sites))), None)

    def why_not_new(self, scheme: Scheme, site: Site) -> str:
        """The objection that remains under the most fitting scale dtype."""
        roomy = replace(site, rows=_ROOMY, columns=_ROOMY, fused=False, expert=False)
        way = self.spell(scheme, [roomy]) or next(spellings(scheme, self.target.dtype))
        return self._objection(way, site) or "no scheme fits all layers"

    def _find_spelling(self, scheme: Scheme, sites: frozenset[Site]) -> Scheme | None:
        ways = spellings(scheme, self.target.dtype)
        return next((way for way in ways if not self.objection(way, sites)), None)

    def _find_held_near(self, source: Scheme, sites: frozenset[Site]) -> list[Scheme]:
        if source.element.kind == "int":  # new codes may as well use every bit that they take up
            wider = (bits for bits in self.adapter.stored_bits if bits >= source.element.bits)
            source = replace(source, element=integer(next(wider, source.element.bits)))
        return [scheme for option in nearest_first(source) if (scheme := self._spelling(option, sites))]

    def _find_objection(self, scheme: Scheme, site: Site) -> str | None:
        if self._symmetric and scheme.zero:
            return "it needs zero points, and --symmetric forbids them"
        return self.adapter.objection(scheme, site) or self._unrunnable(scheme, site)

    def _unrunnable(self, scheme: Scheme, site: Site) -> str | None:
        """Why the runtime runs these weights neither with their own activations nor with the format's."""
        if self._limits is None:
            return None
        bare = _bare(scheme)
        if scheme != bare and not self.activation_objection(scheme, site):
            return None
        return self.runtime_objection(replace(bare, activations=self.adapter.implied_activations(bare)), site)

    def _find_offers(self, uses: Uses) -> Iterator[list[Scheme]]:
        """Best first. There are hundreds, and one of the first nearly always fits."""
        sources = {scheme for scheme, _ in uses}
        if (
            self.adapter.sharing == "fused"
            and len({(s.without_column_factors().input_transform, s.output_transform) for s in sources}) > 1
        ):
            return
        elements = {scheme.element for scheme in sources}

        def drawbacks(variants: list[Scheme]) -> tuple[bool, bool]:
            element, schemes = variants[0].element, [adopt(variants[0], source) for source in sources]
            widened = element.kind != "int" and element not in elements
            loses = widened or any(self.activation_objection(adopt(variants[0], s), site) for s, site in uses)
            return any(map(self._needs_calibration, schemes)), loses

        last_resorts = []
        for variants in code_keeping(
            sources, self.target.dtype, self._narrow, any(site.expert for _, site in uses)
        ):
            held = [
                way for way in variants if not any(self._objection(adopt(way, s), site) for s, site in uses)
            ]
            if held and any(drawbacks(held)):
                last_resorts.append(held)
            elif held:
                yield held
        yield from sorted(last_resorts, key=drawbacks)

    def _needs_calibration(self, scheme: Scheme) -> bool:
        """Whether the target would add a static activation scale for which no value can be assumed."""
        implied = self.adapter.implied_activations(scheme)
        return bool(implied and implied != scheme.activations and implied.static and not implied.scale_dtype)


def reach_exactly(member: Reachable, scheme: Scheme) -> Reached | None:
    """The member in the very scheme that new codes would get, its activations aside."""
    reached = member.reach(scheme)
    return reached if reached and _bare(reached.weight.scheme) == _bare(scheme) else None


def _bare(scheme: Scheme) -> Scheme:
    return changed_scheme(scheme, activations=None, output_activations=None)


def _reach_all(members: Sequence[Reachable], template: Scheme, below: float) -> list[Reached] | None:
    """The members in this scheme, if every one of them changes by less than `below`."""
    results = []
    for member in members:
        if (reached := member.reach(template)) is None or reached.bound >= below:
            return None
        results.append(reached)
    return results
