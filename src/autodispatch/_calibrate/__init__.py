"""Timing this machine, and judging and reporting what was found."""
