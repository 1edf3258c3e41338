"""The KV codec against fused-turboquant 0.1.0: `python -m benchmarks.kv`.

Both get the same bfloat16 tensors, and decode to float32. Our results are first held against the library's
CPU path. Times are wall-clock for calls made back to back, so they include the launches. "scores 4:1" has
four query heads to a KV head. On a CPU the library has no kernel for scores, and decodes the keys instead.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from weighbridge.kernels.kv.codec import make_codec

KV_HEADS = 8
Work = Callable[[], object]


def seconds_a_call(works: list[Work], device: torch.device, rounds: int) -> list[float]:
    """The median of rounds that alternate between the candidates."""

    def timed(work: Work, calls: int) -> float:
        wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    for work in works:
        work()  # compiles
    calls = [max(3, int(0.002 / timed(work, 2))) for work in works]
    times = [[timed(work, count) for work, count in zip(works, calls, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def check_agreement(dim: int, bits: int, device: torch.device) -> tuple[float, float]:
    """The share of vectors, ours and the library's on this device, whose bytes are not its CPU path's."""
    from fused_turboquant.core.quantizer import TurboQuantMSE

    keys, queries = torch.randn(1, KV_HEADS, 1024, dim).bfloat16(), torch.randn(1, KV_HEADS, 4, dim)
    plain, ours = TurboQuantMSE(dim, bits), make_codec(keys, bits, library="fused-turboquant")
    expected = plain.encode(keys)
    records = torch.cat([expected.indices, expected.norms[..., None].view(torch.uint8)], -1).to(device)
    decoded = plain.decode(expected)
    for found, wanted in (
        (ours.decode(records), decoded),
        (ours.scores(queries.to(device), records), queries @ decoded.mT),
    ):
        if not (error := float((found.cpu() - wanted).norm() / wanted.norm())) < 1e-5:
            raise SystemExit(f"our result differs from fused-turboquant's CPU path by {error:.2g}")
    keys = keys.to(device)
    encoded = (ours.encode(keys)[..., :-4], TurboQuantMSE(dim, bits, device=device).encode(keys).indices)
    own, theirs = (float((each.cpu() != expected.indices).any(-1).float().mean()) for each in encoded)
    # A coordinate within float32 rounding of an edge may fall on either side.
    if own > 0.002:
        raise SystemExit(f"{own:.2%} of our records differ from those of fused-turboquant's CPU path")
    return own, theirs


def cases(dim: int, bits: int, tokens: int, device: torch.device) -> Iterator[tuple[str, Work, Work]]:
    from fused_turboquant.core.quantizer import TurboQuantMSE
    from fused_turboquant.kernels.triton_attention import fused_qk_scores_rht

    keys = torch.randn(1, KV_HEADS, tokens, dim, device=device, dtype=torch.bfloat16)
    ours, theirs = make_codec(keys, bits, library="fused-turboquant"), TurboQuantMSE(dim, bits, device=device)
    records, packed = ours.encode(keys), theirs.encode(keys)

    def their_scores(queries: torch.Tensor) -> torch.Tensor:
        if device.type != "cuda":
            return queries.float().view(1, KV_HEADS, -1, dim) @ theirs.decode(packed).mT
        rotated = theirs.rotation(queries.float())
        return fused_qk_scores_rht(rotated, packed.indices, packed.norms, theirs.quantizer.levels, 1.0, bits)

    yield "encode", partial(ours.encode, keys), partial(theirs.encode, keys)
    yield "decode", partial(ours.decode, records), partial(theirs.decode, packed)
    for group in (1, 4):
        queries = torch.randn(1, KV_HEADS * group, 1, dim, device=device, dtype=torch.bfloat16)
        yield f"scores {group}:1", partial(ours.scores, queries, records), partial(their_scores, queries)


def main() -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--bits", type=int, nargs="+", default=[2, 3, 4])
    lengths = [1, 4096, 131072] if device.type == "cuda" else [1, 4096]
    parser.add_argument("--tokens", type=int, nargs="+", default=lengths)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    name = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"{name}; torch {torch.__version__}; {KV_HEADS} KV heads; microseconds, ours / fused-turboquant's")
    speedups: dict[str, list[float]] = {}
    for dim in arguments.head_sizes:
        for bits in arguments.bits:
            own, other = check_agreement(dim, bits, device)
            print(f"head {dim:3}, {bits} bits: vectors unlike the library's CPU path {own:.2%} / {other:.2%}")
            for tokens in arguments.tokens:
                cells = []
                for case, *works in cases(dim, bits, tokens, device):
                    ours, theirs = seconds_a_call(works, device, arguments.rounds)
                    speedups.setdefault(case, []).append(theirs / ours)
                    cells.append(f"{case} {ours * 1e6:6.0f} /{theirs * 1e6:6.0f}")
                print(f"head {dim:3}, {bits} bits, {tokens:6} tokens | {' | '.join(cells)}", flush=True)
    for case, ratios in speedups.items():
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f}"
        print(f"speed-up of {case}: {spread}")


if __name__ == "__main__":
    main()
