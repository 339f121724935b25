"""The GPU routes."""

ROUTES = ()
