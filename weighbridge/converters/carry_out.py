"""Carrying out a plan in the staging folder: quantize, write, read back and hash, overlapping."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from weighbridge._version import __version__
from weighbridge.converters.plan_outcome import plan_outcome
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.quantizing.nearest import NewWeights, requantize
from weighbridge.converters.quantizing.spool import Spool
from weighbridge.converters.writing.following import Follower
from weighbridge.converters.writing.output_files import Files, lay_out_files
from weighbridge.converters.writing.readback import READ_BACK, open_written, read_back, read_written
from weighbridge.converters.writing.receipts import Receipts
from weighbridge.converters.writing.shards import Writing, fingerprint
from weighbridge.execution.runner import Runner
from weighbridge.ir.checkpoint import Origin
from weighbridge.ir.findings import Finding
from weighbridge.kernels.gpu import device
from weighbridge.reports.assembly import describe
from weighbridge.reports.model import Subject
from weighbridge.storage.output.staging import Staging
from weighbridge.verifiers.job import Outcome, skipped

# A smaller output stays in the page cache anyway, and is written in a moment.
_LEAST_BYTES_TO_FOLLOW = 1 << 29


@dataclass(frozen=True)
class Work:
    """`output` is where the result lies in the staging folder, under the destination's name."""

    plan: Plan
    staging: Staging
    output: Origin
    runner: Runner
    verify: bool
    streamed: bool
    hashed: bool


def carry_out(work: Work, files: Files) -> tuple[list[Outcome], tuple[Subject, Subject]]:
    """The outcomes, and the descriptions of the output and of the source. `files` has no new codes yet."""
    plan, runner, origin = work.plan, work.runner, work.plan.source.origin
    notes = []
    if not work.staging.begin(
        fingerprint(files, repr((__version__, plan.options, origin.commit, work.streamed)))
    ):
        message = "an interrupted run had other options or another source, so its work was discarded"
        notes.append(Finding("resumed", "info", message))
    hash_with = runner if work.hashed else None
    with ExitStack() as stack:
        receipts = stack.enter_context(Receipts(work.staging))
        source = stack.enter_context(
            runner.beside(partial(describe, origin, plan.source.format, None if work.streamed else hash_with))
        )
        new = _new_weights(work)
        if new.weights:
            files.release()
            files = lay_out_files(plan, new.weights)
        planned = plan_outcome(plan, files, not work.verify)
        writing = Writing(files, receipts, runner, trust_receipts=work.streamed and not plan.recipes)
        files.release()
        described = partial(describe, work.output, plan.adapter.name, hash_with, writing.wait_for)
        # Without hashes the description notes the files' times, which are final only once they are written.
        output = stack.enter_context(runner.beside(described, writing.abandon)) if work.hashed else described
        findings, checked = _write_and_read_back(work, files, writing)
        planned = replace(planned, findings=[*planned.findings, *new.findings, *notes, *findings])
        return [planned, *map(Outcome, new.checks), *checked], (output(), source())


def _new_weights(work: Work) -> NewWeights:
    plan, spool = work.plan, Spool(work.staging.scratch)
    if plan.options.calibration:
        from weighbridge.converters.quantizing.calibration import calibrate

        if gpu := plan.options.device:
            for module in plan.recipes:
                gpu.record(device.Work.ROUNDING, module, on_gpu=False)
        return calibrate(plan, spool)
    return requantize(plan, spool, work.runner, work.streamed) if plan.recipes else NewWeights({})


def _write_and_read_back(work: Work, files: Files, writing: Writing) -> tuple[list[Finding], list[Outcome]]:
    plan, runner = work.plan, work.runner
    if not work.verify or runner.is_remote or not _is_worth_following(plan, writing):
        findings = [*writing.run(), *writing.rejected_shards()]
        if not work.verify:
            return findings, [skipped(name, "--no-verify turned it off") for name in READ_BACK]
        return findings, read_back(plan, read_written(plan, files.model, open_written(work.output), runner))
    source = open_written(work.output)
    follower = Follower(source, writing)
    job = read_written(plan, files.model, source, runner)
    follower.hand_over()
    with runner.beside(partial(read_back, plan, job), writing.abandon) as outcomes:
        findings, checked = [*writing.run(), *follower.late_changes()], outcomes()
    # Only now, since the library needs as much memory for a large header as the read-back does.
    return [*findings, *writing.rejected_shards()], checked


def _is_worth_following(plan: Plan, writing: Writing) -> bool:
    if any(recipe.scheme.zero and not recipe.scheme.centered for recipe in plan.recipes.values()):
        return False  # a reader may look at zero points as it opens, which would round all on one thread
    shards = writing.pending.values()
    return len(shards) > 1 and sum(shard.size for shard in shards) >= _LEAST_BYTES_TO_FOLLOW
