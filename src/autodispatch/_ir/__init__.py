"""The tile language, in which every operation is written. Nothing here knows about a back end."""
