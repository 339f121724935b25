"""Which route: the cost model, the profile, residency, and the cached decision."""
