"""Which checks a run's options call for. One that did not run must not look like one that passed."""

from collections.abc import Sequence

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.runtimes.registry import find_runtime
from weighbridge.verifiers.job import CheckOptions, Outcome


def users_of_options(options: CheckOptions) -> dict[str, tuple[str, ...]]:
    """Each option that was given, and the checks that act on it."""
    # These have no kernels to choose from, but they can be kept off the GPU.
    on_cpu = ("model", "serve") if options.backend == "cpu" else ()
    # Of the loaders, it can try only transformers.
    loaded = ("model",) if options.runtime == "transformers" else ()
    served = ("serve",) if options.runtime else ()
    on_gpu = () if options.backend == "cpu" else ("forward", "model", "kv", *served)
    cut = served if options.runtime and find_runtime(options.runtime).cuts_layers else ()
    table = {
        "--layers": (options.layers is not None, ("weights", "forward", "kv")),
        "--backend": (options.backend != "auto", ("forward", "kv", *on_cpu)),
        "--device cuda": (options.device is not None, ("weights", *on_gpu)),
        "--text": (options.text is not None, ("model", "kv", *served)),
        "--max-tokens": (options.max_tokens is not None, ("model", "kv", *served)),
        "--runtime": (options.runtime is not None, ("audit", *loaded, "serve")),
        "--runtime-path": (options.runtime_path is not None, ("serve",)),
        "--gpu": (options.gpu is not None, ("audit",)),
        "--tensor-parallel": (options.tensor_parallel != 1, ("audit", *cut)),
        "--kernel-source": (options.kernel_source is not None, ("audit",)),
    }
    return {option: users for option, (is_given, users) in table.items() if is_given}


def insist(
    outcomes: list[Outcome],
    demanded: list[str],
    options: CheckOptions,
    obstacles: Sequence[WeighbridgeError] = (),
) -> None:
    """A run passes only if all that was asked for ran, by name or through an option, and no check gave up."""
    checks = {outcome.check.name: outcome.check for outcome in outcomes}
    if any(check.status == "failed" for check in checks.values()):
        return
    if obstacles:
        raise obstacles[0]
    ran = [name for name, check in checks.items() if check.status == "passed"]
    if reasons := "; ".join(f"{name}: {checks[name].summary}" for name in demanded if name not in ran):
        if not ran:
            raise WeighbridgeError(f"no check could run ({reasons})")
        raise WeighbridgeError(
            f"a check that was asked for could not run ({reasons}). {', '.join(ran)} passed."
        )
    needs = users_of_options(options) | (
        {"--kernel-source": ("sidecar-pins",)} if options.kernel_source else {}
    )
    if options.backend == "cpu":  # it only keeps the checks off a GPU
        del needs["--backend"]
    for option, users in needs.items():
        if not set(users) & set(ran):
            reasons = "; ".join(f"{name}: {checks[name].summary}" for name in users if name in checks)
            reasons = reasons or "this is no model's own folder"
            raise WeighbridgeError(
                f"{option} applies to the {' or '.join(users)} check, which did not run ({reasons})"
            )
