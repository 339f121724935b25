"""Turns what a caller passes into arrays and numbers, or says what is wrong with it."""
