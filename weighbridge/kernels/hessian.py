"""The second moments of a layer's inputs, which are the Hessian of its squared output error."""

import torch

from weighbridge.ir.tensor import spans

_PANEL_ROWS = 192


class Hessian:
    """Only the upper triangle is summed: by Triton on a GPU, and by BLAS on a CPU."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.tokens = 0
        self._upper = torch.zeros(width, width, dtype=torch.float32, device=device)

    def add(self, inputs: torch.Tensor) -> None:
        total, width = self._upper, len(self._upper)
        if inputs.shape[-1] != width or inputs.device != total.device:
            raise ValueError(
                f"expected [..., {width}] on {total.device}, not {list(inputs.shape)} on {inputs.device}"
            )
        rows = inputs.reshape(-1, width)
        self.tokens += len(rows)
        if rows.is_cuda:
            from weighbridge.kernels.triton.hessian import add_gram

            add_gram(total, rows)
            return
        rows = rows.float()
        for start, stop in spans(0, width, _PANEL_ROWS):
            total[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:])

    def mean(self) -> torch.Tensor:
        """`inputs.T @ inputs / tokens`."""
        return self._upper.triu().add_(self._upper.triu(1).T).div_(max(self.tokens, 1))
