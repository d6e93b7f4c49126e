"""GPTQ (Frantar et al., 2023): rounds a matrix so that its outputs change as little as they can.

It rounds one input's weights at a time, and those that are still to come make up for the error.
How well one input can stand in for another is in the Hessian: the sum of x xᵀ over sample inputs.
"""

import torch

WEIGHTS_AT_ONCE = 2**24  # to give `levels`, which makes several copies of them
_CHUNK = 64  # inputs whose errors reach all the others in one matrix product
# A few thousand tokens overstate how alike the inputs are, so each also counts by itself.
_DAMPING = 0.05


class Gptq:
    """Rounds the rows of matrices whose inputs have this Hessian. No row depends on another."""

    def __init__(self, hessian: torch.Tensor) -> None:
        # The loop runs backwards. So the largest inputs come first, while most others can move.
        order = self._order = hessian.diagonal().argsort(stable=True)
        hessian = hessian.index_select(0, order).index_select(1, order)
        hessian.diagonal().copy_(damped_diagonal(hessian))
        # With H = RᵀR, errors e cost |R e|². Row i of R holds only the inputs from i on.
        self._shares = torch.linalg.cholesky(hessian).T
        self._shares /= self._shares.diagonal().clone()[:, None]

    def levels(
        self, weight: torch.Tensor, scales: torch.Tensor, bounds: tuple[torch.Tensor, torch.Tensor]
    ) -> torch.Tensor:
        """Returns whole numbers within `bounds`, which times their scales stand for `weight`.

        `scales` broadcasts to the weight, outputs x inputs. A bound is a number, or one an output.
        """
        order, shares = self._order, self._shares
        errors = weight.T.contiguous()[order]
        steps = scales.expand_as(weight).T.contiguous()[order]
        rounded = errors.clone()  # each input's targets, until it has been rounded
        for start in reversed(range(0, len(order), _CHUNK)):
            end = min(start + _CHUNK, len(order))
            rounded[start:end].addmm_(shares[start:end, end:], errors[end:])
            for i in reversed(range(start, end)):
                row, step = rounded[i], steps[i]
                row.addmv_(errors[i + 1 : end].T, shares[i, i + 1 : end])
                row.div_(step).round_().clamp_(*bounds)
                errors[i].addcmul_(row, step, value=-1)
        return rounded[order.argsort()].T.contiguous()


def damped_diagonal(hessian: torch.Tensor) -> torch.Tensor:
    """How much each input matters. One that is silent here may not be on other texts."""
    squares = hessian.diagonal()
    return squares + _DAMPING * (squares + squares.median()) + 1e-20
