"""Where, along the rows, one route takes over from another."""

from itertools import pairwise

from autodispatch._calibrate.functions import AnyScenario
from autodispatch._dispatch.cost.measurement import Scenario
from autodispatch._dispatch.environment import Environment
from autodispatch._dispatch.pricing import price
from autodispatch._routes.registry import ROUTES


def prices(
    case: AnyScenario, environment: Environment, route: str | None = None
) -> dict[str, float]:
    """Cheapest first, for data on the host; or on one `route`, for data that is in place."""
    data_on = "cpu" if route is None else ROUTES[route].device
    return price(case.problem, data_on, route or "auto", environment).prices


def crossovers(case: Scenario, environment: Environment, most_rows: int) -> list[tuple[int, str]]:
    """Each number of rows from which a route wins, to within a few percent, and that route."""

    def winner(rows: int) -> str:
        return next(iter(prices(case._replace(batch=rows), environment)))

    grid = [(rows, winner(rows)) for rows in sorted({*_powers_of_three(most_rows), most_rows})]
    found = [grid[0]]
    for (low, before), (high, after) in pairwise(grid):
        if before != after:
            while high - low > max(1, low // 16):
                middle = max(low + 1, int((low * high) ** 0.5))
                low, high = (low, middle) if winner(middle) == after else (middle, high)
            found.append((high, after))
    return found


def _powers_of_three(limit: int) -> list[int]:
    return [3**exponent for exponent in range(limit.bit_length()) if 3**exponent <= limit]
