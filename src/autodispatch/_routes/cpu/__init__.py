"""The back end that compiles a program to vector code."""

ROUTES = ()
