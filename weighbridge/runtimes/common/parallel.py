"""Which tensor-parallel sizes cut every layer between its groups, blocks and packed words."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from weighbridge.families.cuts import Cut, attention_heads, cut_of, mamba_groups, recurrent_heads
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.stored import Stored, Use

_USUAL_SIZES = (1, 2, 4, 8, 16)

# How a module is cut, its shape and its scheme: all that matters to the cut.
_Kind = tuple[Cut | None, tuple[int, int], Scheme]


def check_parallel(
    stored: Stored, deployment: Deployment, as_cut: Callable[[Use], Use] = lambda use: use
) -> Iterator[Problem]:
    """`as_cut` gives a layer as the server holds it when it cuts it."""
    checkpoint, family, size = stored.checkpoint, stored.family, deployment.tensor_parallel
    heads, kv_heads = attention_heads(checkpoint.config)
    groups = mamba_groups(checkpoint.config)
    kinds: dict[tuple[_Kind, bool], list[str]] = defaultdict(list)
    for use, modules in stored.uses.items():
        kinds[_kind(as_cut(use)), use.is_expert] += modules

    def obstacles(parts: int) -> Iterator[tuple[str, list[str]]]:
        if heads % parts or (kv_heads % parts and parts % kv_heads):
            yield f"{heads} attention heads and {kv_heads} KV heads", []
        for key, own in recurrent_heads(checkpoint.config).items():
            if own % parts:
                yield f"{key} = {own}", []
        if groups > 1 and groups % parts:
            yield f"{groups} groups of Mamba heads", []
        for (kind, _), modules in kinds.items() if parts > 1 else ():
            if obstacle := _obstacle(checkpoint.format, kind, parts, kv_heads):
                yield obstacle, modules

    working = ", ".join(str(parts) for parts in sorted({*_USUAL_SIZES, size}) if not any(obstacles(parts)))
    blocked = list(obstacles(size))
    if not blocked:
        message = "the tensor-parallel sizes that cut every layer cleanly"
        yield Problem(Effect.CAVEAT, Finding("tensor-parallel-sizes", "info", message, found=working))
    for obstacle, modules in blocked:
        message = "the layer cannot be cut for this tensor-parallel size"
        fix = f"These sizes work: {working}."
        if modules:
            fix += " Or quantize with smaller groups"
            fix += ", or serve with expert parallelism." if family.expert_bank(modules[0]) else "."
        expected = f"{size} equal parts"
        finding = Finding("tensor-parallel-blocked", "error", message, None, None, expected, obstacle, fix)
        yield Problem(Effect.UNSUPPORTED, finding).at(modules or ["attention"])


def cut_objection(use: Use, deployment: Deployment) -> str | None:
    """Why one kind of layer cannot be cut in this scheme. The planner then tries smaller groups."""
    parts, kv_heads = deployment.tensor_parallel, attention_heads(use.config)[1]
    obstacle = _obstacle(use.format, _kind(use), parts, kv_heads) if parts > 1 else None
    return obstacle and f"{parts} GPUs cannot share {obstacle}"


def _kind(use: Use) -> _Kind:
    return cut_of(use.module), (use.rows, use.columns), use.scheme


def _obstacle(format_name: str, kind: _Kind, parts: int, kv_heads: int) -> str | None:
    cut, (rows, columns), scheme = kind
    bits = scheme.element.bits
    if format_name == "compressed-tensors" and (scheme.input_transform or scheme.output_transform):
        return "a transform, which is never cut"
    if cut is Cut.COLUMNS:
        rotation = scheme.input_transform.size if scheme.input_transform else 1
        in_words = scheme.element.kind == "int" or format_name == "humming"
        if columns % (parts * (scheme.cell_columns or 1)):
            return f"{columns} columns" + (
                f" in groups of {scheme.cell_columns}" if scheme.cell_columns else ""
            )
        if columns // parts % rotation:
            return f"{columns} columns, rotated in blocks of {rotation}"
        if columns // parts * bits % (32 if in_words else 8):
            return f"{columns} columns, whose parts end inside a packed word"
    elif cut:
        parts = min(parts, kv_heads or parts) if cut is Cut.KV_HEADS else parts
        if parts > 1 and rows % (parts * (scheme.cell_rows or 1)):
            return f"{rows} rows" + (f" in blocks of {scheme.cell_rows}" if scheme.cell_rows > 1 else "")
        if parts > 1 and scheme.zero == "int" and rows // parts * bits % 32:
            return f"{rows} rows, whose parts end inside a word of zero points"
    return None
