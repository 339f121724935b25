"""A Runge-Kutta solve, and its adjoint."""
