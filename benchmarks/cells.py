"""Plants single faults in real quantized weights, and checks each against the dense original.

    python -m benchmarks.cells DENSE CHECKPOINT... [--faults PATTERN] [--trials N] [--layers N]

Prints the share that fails the weights check, as a Markdown table. The first row is the sound checkpoint.
`benchmarks/other_quantizers.py` makes checkpoints to run it on.
"""

import argparse
import re
from pathlib import Path

import numpy as np

import weighbridge
from benchmarks.cell_faults import FAULTS, plant
from weighbridge.cli.tuning import tune_process
from weighbridge.families import family_of
from weighbridge.verifiers.weights.pairs import Pair, judge
from weighbridge.verifiers.weights.peers import against_peers


class Campaign:
    """A fault changes one layer, so the verdicts of its peers are kept from one trial to the next."""

    def __init__(self, checkpoint, dense):
        self.family = family_of(checkpoint.config)
        self.pairs = {
            name: Pair(name, weight, dense.tensors[f"{name}.weight"])
            for name, weight in checkpoint.weights.items()
        }
        self.alone = {name: judge(pair) for name, pair in self.pairs.items()}

    def verdict(self, name, weight):
        verdict = judge(Pair(name, weight, self.pairs[name].wanted))
        if not verdict.fidelity:
            return verdict
        return against_peers(self.family, self.pairs, self.alone | {name: verdict}).get(name, verdict)

    def false_alarms(self):
        verdicts = self.alone | against_peers(self.family, self.pairs, self.alone)
        return sum(bool(verdict.findings) for verdict in verdicts.values())

    def caught(self, fault, trials=1, layers=None, seed=0):
        """For each fault that could be planted, whether its layer failed."""
        rng = np.random.default_rng(seed)
        return [
            not self.verdict(name, faulty).fidelity
            for name in rng.permutation(list(self.pairs))[:layers].tolist()
            for _ in range(trials)
            if (faulty := plant(self.pairs[name].found, fault, rng))
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dense")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--faults", default="", help="only the faults whose names match")
    parser.add_argument("--trials", type=int, default=1, help="faults of each kind in each layer")
    parser.add_argument("--layers", type=int, help="plant in so many random layers, not in all")
    options = parser.parse_args()
    tune_process()
    dense = weighbridge.open(options.dense)
    campaigns = [Campaign(weighbridge.open(path), dense) for path in options.checkpoints]

    def row(name, cells):
        print("|", " | ".join([name, *cells]), "|", flush=True)

    row("fault", [Path(path).name for path in options.checkpoints])
    row("---", ["---"] * len(campaigns))
    row("none", [f"{each.false_alarms()} of {len(each.pairs)}" for each in campaigns])
    for name, fault in FAULTS.items():
        if re.search(options.faults, name):
            results = [each.caught(fault, options.trials, options.layers) for each in campaigns]
            row(name, [f"{sum(caught):,} of {len(caught):,}" if caught else "" for caught in results])


if __name__ == "__main__":
    main()
