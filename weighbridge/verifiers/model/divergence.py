"""How far one model's predictions lie from another's."""

import hashlib
import math

import numpy as np
import torch

from weighbridge.ir.dtypes import Array
from weighbridge.ir.tensor import spans
from weighbridge.reports.model import Runs

# Neighbouring tokens err together, so the standard error is taken over runs of this many.
_RUN_TOKENS = 32
_CHUNK_LOGITS = 1 << 21
# Of all that a model knows beyond a uniform guess, the text is taken to supply at least this much.
_LEAST_SHARE_READ = 0.2


class Divergence:
    """Sums over every position that has a next token."""

    def __init__(self) -> None:
        # For each position: KL, top-1 agreement, the two models' losses, and the reference's entropy.
        self._measures: list[Array] = []
        self._reference_mass: torch.Tensor | float = 0.0
        self._tokens = hashlib.sha256()

    def add(self, tokens: torch.Tensor, reference: torch.Tensor, found: torch.Tensor) -> None:
        """`tokens` is `[windows, length]`, and the logits are `[windows, length, vocabulary]`."""
        for window, wanted, got in zip(tokens.to(reference.device), reference, found, strict=True):
            self._tokens.update(repr(window.tolist()).encode())
            for start, stop in spans(0, len(window) - 1, _CHUNK_LOGITS // wanted.shape[-1]):
                self._add_positions(window[start + 1 : stop + 1, None], wanted[start:stop], got[start:stop])

    def _add_positions(self, following: torch.Tensor, reference: torch.Tensor, found: torch.Tensor) -> None:
        wanted, got = reference.float().log_softmax(-1), found.float().log_softmax(-1)
        mass = wanted.exp()
        # A model may rule tokens out with a logit of minus infinity.
        ruled_out = mass == 0
        measures = (
            (mass * (wanted - got).masked_fill_(ruled_out, 0)).sum(-1),
            (wanted.argmax(-1) == got.argmax(-1)).float(),
            -wanted.gather(-1, following)[:, 0],
            -got.gather(-1, following)[:, 0],
            -(mass * wanted.masked_fill(ruled_out, 0)).sum(-1),
        )
        self._measures.append(torch.stack(measures).double().cpu().numpy())
        self._reference_mass = self._reference_mass + mass.sum(0).double()

    def figures(self) -> dict[str, float]:
        """KL(reference || model) is in nats a token.

        `kl_without_context` is the least KL that a model could reach if it ignored the text.
        """
        kl, agrees, reference_loss, loss, entropy = np.concatenate(self._measures, axis=1)
        kl = np.maximum(kl, 0)
        runs = _run_means(kl)
        average = torch.as_tensor(self._reference_mass) / len(kl)
        with np.errstate(over="ignore", invalid="ignore"):
            figures = {
                "kl": kl.mean(),
                "kl_stderr": np.std(runs, ddof=1) / math.sqrt(len(runs)) if len(runs) > 1 else math.nan,
                **{f"kl_p{percent}": np.percentile(kl, percent) for percent in (50, 90, 99)},
                "kl_max": kl.max(),
                "kl_without_context": float(torch.special.entr(average).sum()) - entropy.mean(),
                "kl_to_uniform": math.log(len(average)) - entropy.mean(),
                "top1_agreement": agrees.mean(),
                "perplexity": np.exp(loss.mean()),
                "reference_perplexity": np.exp(reference_loss.mean()),
                "perplexity_ratio": np.exp(loss.mean() - reference_loss.mean()),
                "tokens": len(kl),
            }
        return {name: float(value) for name, value in figures.items()}

    def runs(self) -> Runs | None:
        """None if a figure is not finite."""
        kl, agrees, reference_loss, loss, _ = np.concatenate(self._measures, axis=1)
        if not np.isfinite([kl, reference_loss, loss]).all():
            return None
        return Runs(
            tokens_sha256=self._tokens.hexdigest(),
            kl=_run_means(np.maximum(kl, 0)),
            top1_agreement=_run_means(agrees),
            log_perplexity_ratio=_run_means(loss - reference_loss),
        )


def _run_means(values: Array) -> list[float]:
    count = max(len(values) // _RUN_TOKENS, min(len(values), 8))
    return [float(run.mean()) for run in np.array_split(values, count)]


def kl_limit(figures: dict[str, float], share: float) -> float:
    """A model that hardly reads its text still has predictions to lose, and rounding still moves them."""
    rounding = 1e-6
    return (
        share * max(figures["kl_without_context"], _LEAST_SHARE_READ * figures["kl_to_uniform"], 0) + rounding
    )


def exceeds(figures: dict[str, float], share: float) -> bool:
    """Whether the KL is over `share` of that of a model that ignores the text, or is not a number."""
    return not figures["kl"] <= kl_limit(figures, share)
