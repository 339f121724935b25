"""Every route, by name. On a tie in price the earlier one wins."""

from autodispatch._routes import cpu, cuda
from autodispatch._routes.arrays.route import NumpyRoute
from autodispatch._routes.protocol import Route

_ALL: tuple[Route, ...] = (*cpu.ROUTES, NumpyRoute(), *cuda.ROUTES)
ROUTES = {route.name: route for route in _ALL}
