"""An option that takes one value refuses a second, where the parser would keep the last without a word."""

from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from weighbridge.ir.findings import WeighbridgeError


class OneValueEach(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [copy(each) for each in self.params if isinstance(each, TyperOption) and not each.multiple]
        parser = self.make_parser(ctx)
        for option in single:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given = parser.parse_args(args=list(args))[0]
        for option in () if ctx.resilient_parsing else single:
            if len(values := list(dict.fromkeys(given.get(option.name or "", ())))) == 1 or not values:
                continue
            if option.secondary_opts:
                raise WeighbridgeError(
                    f"{option.opts[0]} and {option.secondary_opts[0]} contradict each other"
                )
            raise WeighbridgeError(
                f"{option.opts[0]} takes one value, and was given {' and '.join(map(repr, values))}"
            )
        return super().parse_args(ctx, args)
