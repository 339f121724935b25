"""A profile as a picture: time against rows, and which route wins where."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from autodispatch._calibrate.crossovers import prices
from autodispatch._dispatch.cost.measurement import Scenario
from autodispatch._dispatch.decision import format_seconds
from autodispatch._dispatch.environment import Environment
from autodispatch._dispatch.profile.document import Profile
from autodispatch._routes.registry import ROUTES
from autodispatch._storage import write_atomically

#: Okabe and Ito's palette, which the colour-blind can tell apart.
_COLOURS = dict(zip(ROUTES, ("#0072B2", "#009E73", "#E69F00", "#CC79A7", "#D55E00"), strict=True))
#: A chain with fewer says little about products.
_LEAST_PARAMS = 5000
_MAP_ROWS = np.unique(np.geomspace(1, 1e6, 49).round()).astype(int)
_MAP_WIDTHS = np.unique(np.geomspace(4, 2048, 19).round()).astype(int)


def plot(profile: Profile, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 7.5), layout="constrained")
    environment = Environment.of(profile)
    for op, (left, right) in zip(("forward", "grad"), figure.subplots(2, 2), strict=True):
        _draw_times(left, profile, _best_timed(profile, op))
        _draw_winners(right, environment, op)
    shown = [name for name in ROUTES if environment.model.knows(ROUTES[name])]
    handles = [Patch(color=_COLOURS[name], label=name) for name in shown]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(ROUTES), frameon=False)
    figure.suptitle(str(profile.fingerprint), parse_math=False)
    if not path.suffix and not path.exists():  # As Matplotlib would name it.
        path = path.with_suffix(".png")
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:] or "png", dpi=110)
    write_atomically(path, picture.getvalue())


def _chain_of(case: Scenario) -> Scenario:
    return case._replace(batch=1)


def _best_timed(profile: Profile, op: str) -> Scenario | None:
    """The single chain with the most timings of `op`, or failing that, of anything."""
    chains = [_chain_of(each._case) for each in profile.measurements if each.members == 1]
    chains = [case for case in chains if case.op == op] or chains
    usual = [case for case in chains if case.structure.n_params >= _LEAST_PARAMS] or chains
    return max(dict.fromkeys(usual), key=usual.count, default=None)


def _draw_times(axes: Any, profile: Profile, chain: Scenario | None) -> None:
    """Lines are predictions and dots are timings, both with the data in place."""
    if chain is None:
        axes.set_axis_off()
        return
    timed = [each for each in profile.measurements if _chain_of(each._case) == chain]
    most_rows = max(each.batch for each in timed)
    rows = np.unique(np.geomspace(1, 2 * most_rows + 1, 120).round()).astype(int).tolist()
    environment = Environment.of(profile)
    for route in dict.fromkeys(each.route for each in timed):
        curve = [prices(chain._replace(batch=n), environment, route).get(route) for n in rows]
        axes.loglog(rows, np.array(curve, float), color=_COLOURS[route], linewidth=1.2)
        dots = [(each.batch, each.seconds) for each in timed if each.route == route]
        axes.loglog(*zip(*dots, strict=True), "o", color=_COLOURS[route], markersize=4)
    axes.yaxis.set_major_formatter(lambda seconds, _: format_seconds(seconds))
    axes.set(xlabel="rows", ylabel="time per call (lines predicted, dots measured)")
    axes.set_title(f"{chain.op} of {chain.structure}, {chain.dtype}", fontsize="medium")
    axes.grid(alpha=0.25)


def _draw_winners(axes: Any, environment: Environment, op: str) -> None:
    from matplotlib.colors import ListedColormap

    def winner(width: int, rows: int) -> int:
        return list(ROUTES).index(next(iter(prices(Scenario(op, (width,) * 4, rows), environment))))

    winners = [[winner(width, n) for n in _MAP_ROWS.tolist()] for width in _MAP_WIDTHS.tolist()]
    colours = ListedColormap(list(_COLOURS.values()))
    edges = _edges(_MAP_ROWS), _edges(_MAP_WIDTHS)
    axes.pcolormesh(*edges, winners, cmap=colours, vmin=-0.5, vmax=len(ROUTES) - 0.5)
    axes.set(xscale="log", xlabel="rows", ylabel="width w")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(f"fastest route for {op} of w-w-w-w:relu, float32", fontsize="medium")


def _edges(centres: Any) -> Any:
    return np.concatenate([centres[:1] * 0.8, np.sqrt(centres[1:] * centres[:-1]), centres[-1:]])
