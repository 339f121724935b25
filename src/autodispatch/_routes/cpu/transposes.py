"""Moves a vector's worth of rows between a tile, where they are lanes, and rows in memory."""

from autodispatch._routes.cpu.code import ADDRESS, WORD, Code, Pointer
from autodispatch._routes.cpu.products import Strided
from autodispatch._routes.cpu.simd import Simd, suffix

#: Up to this width, moving elements one by one takes no longer than shuffling them.
_NARROW = 4


def transpose(
    simd: Simd, tile: Strided, width: int, table: Pointer, to_tile: bool, fills_register: bool
) -> None:
    """Lane i of the tile's features, to or from the row at the address `table[i]`."""
    code, element = simd.code, tile.origin.element
    if width > _NARROW and fills_register:
        code.call(_routine(simd, tile, min(width, simd.lanes), to_tile), tile.origin, table, width)
        return
    with code.each(0, simd.lanes) as lane:
        row, column = table.follow(lane, element), tile.at(k=lane)
        for feature in range(width):
            ends = row + feature, column.at(feature).origin
            ends[to_tile].store(ends[not to_tile].load())


def _routine(caller: Simd, like: Strided, n_features: int, to_tile: bool) -> str:
    """Define, once in a module, the function that moves squares of `n_features` columns."""
    element, module = like.origin.element, caller.code.module
    name = f"{'rows_to_tile' if to_tile else 'tile_to_rows'}_{n_features}_{suffix(element)}"
    if name in module.globals:
        return name
    code = Code(module, name, [ADDRESS, ADDRESS, WORD])
    simd = Simd(code, caller.target, caller.lanes)
    origin, table, width = code.arguments
    with code.each(0, width, n_features) as start:
        first = start.at_most(width - n_features)  # The last square overlaps the one before.
        square = Strided(origin.of(element), like.row_step).at(first)
        columns = [square.at(i).origin for i in range(n_features)]
        if to_tile:
            rows = [
                simd.load(table.follow(i, element) + first, n_features) for i in range(simd.lanes)
            ]
            for column, value in zip(columns, simd.transpose(rows), strict=False):
                simd.store(column, value)
        else:
            for i, value in enumerate(simd.transpose([simd.load(column) for column in columns])):
                simd.store(table.follow(i, element) + first, value, n_features)
    code.builder.ret_void()
    return name
