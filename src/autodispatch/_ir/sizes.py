"""The arithmetic of tiles and caches that every route's geometry needs."""


def ceil_div(n: int, size: int) -> int:
    return -(-n // size)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def share_beyond(cache_bytes: int, n_bytes: float) -> float:
    """The share of a working set that does not fit in a cache."""
    return 1 - cache_bytes / n_bytes if n_bytes > cache_bytes else 0.0
