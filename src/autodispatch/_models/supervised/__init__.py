"""The loss of a model's outputs against targets."""
