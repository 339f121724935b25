"""What to compute. Nothing here knows about a back end."""
