"""The GPU routes. Importing this package imports neither CuPy nor the code generator."""

from autodispatch._routes.cuda.routes import CupyRoute, FusedRoute

ROUTES = (FusedRoute(), CupyRoute())
