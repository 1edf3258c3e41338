"""An option that takes one value and is given two, of which the parser would keep the last without a word."""

import sys
from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from weighbridge.cli.output import say
from weighbridge.ir.findings import WeighbridgeError

# With one of these dropped, a pass would say less than the user asked. Scripts may override any other.
DEMANDS = (
    "--against",
    "--backend",
    "--baseline",
    "--checkpoint",
    "--gpu",
    "--policy",
    "--runtime",
    "--tensor-parallel",
)


class OneValueEach(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [copy(each) for each in self.params if isinstance(each, TyperOption) and not each.multiple]
        parser = self.make_parser(ctx)
        for option in single:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given = parser.parse_args(args=list(args))[0]
        for option in () if ctx.resilient_parsing else single:
            values, name = given.get(option.name or "", []), option.opts[0]
            if len(set(values)) < 2:
                continue
            listed = " and ".join(map(repr, dict.fromkeys(values)))
            problem = f"{name} takes one value, and was given {listed}"
            if option.secondary_opts:
                problem = f"{name} and {option.secondary_opts[0]} contradict each other"
            if name in DEMANDS:
                raise WeighbridgeError(f"{problem}. Run the command once for each.")
            say(f"warning: {problem}. The last counts.", sys.stderr)
        return super().parse_args(ctx, args)
