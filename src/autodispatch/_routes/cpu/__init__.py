"""The back end that compiles a program to explicit vector code, through Numba."""

from autodispatch._routes.cpu.route import NumbaRoute

ROUTES = (NumbaRoute("numba", threaded=False), NumbaRoute("numba-threads", threaded=True))
