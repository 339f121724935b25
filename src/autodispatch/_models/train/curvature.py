"""A dense estimate of the inverse Hessian, and its self-scaled Broyden update.

Urban, Stefanou and Pons, Unveiling the optimization process of physics informed neural networks,
arXiv:2405.04230.
"""

import math
from typing import Any

import numpy as np

from autodispatch._routes.arrays.blas import one_blas_thread
from autodispatch._routes.places import Array

#: Nearer than this to 0, `a` is rounding. s and H y are then parallel, and phi does not matter.
_LEAST_A = 1e-12


class InverseHessian:
    """H, which is the identity while it has no `upper` triangle."""

    def __init__(self, packed: Array = ()) -> None:
        self.upper: Array = None
        if len(packed):
            self.upper, _ = _linalg().lapack.dtpttr(math.isqrt(2 * len(packed)), packed)

    def packed(self) -> Array:
        """A copy of the upper triangle, column after column. It is empty for none."""
        return np.empty(0) if self.upper is None else _linalg().lapack.dtrttp(self.upper)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return InverseHessian, (self.packed(),)

    def times(self, vector: Array) -> Array:
        if self.upper is None:
            return vector
        with one_blas_thread():
            return _linalg().blas.dsymv(1, self.upper, vector)

    def uncouple(self, entries: Array) -> None:
        """So that no other entry's gradient moves these. H stays positive definite."""
        if self.upper is not None and len(entries):
            diagonal = self.upper[entries, entries]
            self.upper[entries] = self.upper[:, entries] = 0
            self.upper[entries, entries] = diagonal

    def update(self, s: Array, y: Array, sbs: float) -> None:
        """Make H y = s, for a step s that changed the gradient by y. `sbs` is s' H^-1 s.

        H <- (H - Hy Hy' / y'Hy + phi y'Hy v v') / tau + s s' / y's, where v = s / y's - Hy / y'Hy.
        A step that shows no curvature changes nothing.
        """
        blas = _linalg().blas
        with one_blas_thread(), np.errstate(all="ignore"):
            hy = y if self.upper is None else blas.dsymv(1, self.upper, y)
            ys, yhy = y @ s, y @ hy
            if not (ys > 0 and yhy > 0):
                return
            unit = 1.0
            if (
                self.upper is None
            ):  # Start from the loss's own scale, which tau could never shrink H to.
                unit = ys / yhy
                hy, yhy, sbs = unit * hy, unit * yhy, sbs / unit
            phi, tau = _self_scaling(sbs / ys, yhy / ys, len(s))
            # All that is added lies in the plane of s and H y, and so is one call, never half done.
            plane = np.array([s, hy]).T
            mixed = -phi / (ys * tau)
            form = [[(1 - mixed * yhy) / ys, mixed], [mixed, (phi - 1) / (yhy * tau)]]
            if np.isfinite(partner := plane @ form).all():
                upper = np.eye(len(s), order="F") if self.upper is None else self.upper
                self.upper = blas.dsyr2k(0.5, plane, partner, unit / tau, upper, overwrite_c=True)


def _self_scaling(b: float, h: float, n: int) -> tuple[float, float]:
    """phi and tau, from b = s'H^-1 s / y's and h = y'Hy / y's, for n parameters."""
    a, rho = b * h - 1, min(1, 1 / b)
    if a < _LEAST_A or n == 1:
        return 1, rho
    least = min(1, h * (1 - math.sqrt(a / (1 + a))))
    theta = max((least - 1) / a, min(1 / least, (1 - b) / b))
    sigma = 1 + a * theta
    root = abs(sigma) ** (1 / (1 - n))
    tau = min(rho * root, sigma) if theta <= 0 else rho * min(root, 1 / theta)
    return (1 - theta) / sigma, tau


def _linalg() -> Any:
    import scipy.linalg

    return scipy.linalg
