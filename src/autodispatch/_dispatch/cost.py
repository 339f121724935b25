"""The cost model: seconds from a route's count of its work."""

from typing import Literal

from autodispatch._routes.protocol import Route, Work
from autodispatch._spec.problem import Problem

Direction = Literal["h2d", "d2h"]
#: Published figures for CuPy over PCIe 3, as (seconds per copy, seconds per byte).
_COPY_ESTIMATE = 1.5e-5, 1 / 10e9


class CostModel:
    """Without measurements, it gives each route's built-in estimates."""

    def knows(self, route: Route) -> bool:
        """Whether the route was measured."""
        return False

    def parts(self, route: Route, problem: Problem, work: Work) -> dict[str, float]:
        """Seconds for each term of the work, with the data in place. They add up to the whole."""
        return {term: amount * route.estimates[term] for term, amount in work.items()}

    def copy_seconds(self, direction: Direction, n_bytes: int) -> float:
        return _COPY_ESTIMATE[0] + n_bytes * _COPY_ESTIMATE[1]
