"""Explicit Runge-Kutta methods, each as one Butcher tableau."""

from dataclasses import dataclass
from math import fsum


@dataclass(frozen=True)
class Tableau:
    """k_i = f(u + h sum_j a_ij k_j) at time t + c_i h;  u' = u + h sum_i b_i k_i.

    `error` weighs the stages into an estimate of the local error, of order h^`order`. `dense`
    gives each b_i as a quartic in the fraction of the step, by its coefficients from the first
    power up. A method without them takes fixed steps, and ends one at every time to be saved.
    """

    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]
    order: int
    error: tuple[float, ...] = ()
    dense: tuple[tuple[float, ...], ...] = ()

    @property
    def n_stages(self) -> int:
        return len(self.b)

    @property
    def c(self) -> list[float]:
        return [round(fsum(row), 14) for row in self.a]

    @property
    def adaptive(self) -> bool:
        return bool(self.error)

    @property
    def interpolant(self) -> tuple[tuple[float, ...], ...]:
        """The stages' weights for each of x, x(1-x), x^2(1-x) and x^2(1-x)^2, at the fraction x.

        The powers in `dense` cancel to a hundredth of their size, which float32 could not bear.
        """
        if not self.dense:
            return (self.b,)
        first, _, third, fourth = zip(*self.dense, strict=True)
        return (
            self.b,
            tuple(d - b for d, b in zip(first, self.b, strict=True)),
            tuple(-d3 - 2 * d4 for d3, d4 in zip(third, fourth, strict=True)),
            fourth,
        )

    @property
    def first_same_as_last(self) -> bool:
        return (*self.a[-1], 0) == self.b


EULER = Tableau(a=((),), b=(1,), order=1)
RK4 = Tableau(a=((), (1 / 2,), (0, 1 / 2), (0, 0, 1)), b=(1 / 6, 1 / 3, 1 / 3, 1 / 6), order=4)

# Tsitouras, "Runge-Kutta pairs of order 5(4) satisfying only the first column simplifying
# assumption", Computers & Mathematics with Applications 62 (2011).
_TSIT5_B = (
    0.09646076681806523,
    0.01,
    0.4798896504144996,
    1.379008574103742,
    -3.290069515436081,
    2.324710524099774,
)
TSIT5 = Tableau(
    a=(
        (),
        (0.161,),
        (-0.008480655492356989, 0.335480655492357),
        (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
        (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
        (
            5.86145544294642,
            -12.92096931784711,
            8.159367898576159,
            -0.071584973281401,
            -0.028269050394068383,
        ),
        _TSIT5_B,
    ),
    b=(*_TSIT5_B, 0),
    order=5,
    error=(
        -0.00178001105222577714,
        -0.0008164344596567469,
        0.007880878010261995,
        -0.1447110071732629,
        0.5823571654525552,
        -0.45808210592918697,
        1 / 66,
    ),
    dense=(
        (1.0, -2.763706197274826, 2.9132554618219126, -1.0530884977290216),
        (0.0, 0.13169999999999998, -0.2234, 0.1017),
        (0.0, 3.9302962368947516, -5.941033872131505, 2.490627285651253),
        (0.0, -12.411077166933676, 30.33818863028232, -16.548102889244902),
        (0.0, 37.50931341651104, -88.1789048947664, 47.37952196281928),
        (0.0, -27.896526289197286, 65.09189467479366, -34.87065786149661),
        (0.0, 1.5, -4.0, 2.5),
    ),
)
TABLEAUS = {"tsit5": TSIT5, "rk4": RK4, "euler": EULER}
