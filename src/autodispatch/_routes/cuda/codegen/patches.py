"""Prints what a deferred gradient needs: stores in place of its sums, and tables of its pieces."""

from collections.abc import Mapping

from autodispatch._ir.program import Accumulate, Program, Statement, SumRows, When, walk
from autodispatch._routes.c_syntax import Code
from autodispatch._routes.cuda.codegen.statements import Call, Printer
from autodispatch._routes.cuda.plan.deferral import Deferral, Term
from autodispatch._routes.cuda.plan.geometry import Arrangement


class StoringPrinter(Printer):
    """The kernel also declares `own_stored`, and `begin`, the first row that it holds."""

    def __init__(
        self,
        code: Code,
        program: Program,
        arrangement: Arrangement,
        calls: Mapping[Statement, Call],
        deferral: Deferral,
    ) -> None:
        others = {each: call for each, call in calls.items() if each not in deferral.columns}
        super().__init__(code, program, arrangement, others)
        self.columns = deferral.columns

    def statement(self, statement: Statement) -> None:
        match statement:
            case Accumulate() | SumRows():
                for tile, column in self.columns[statement]:
                    at = f"{column} * launch.capacity + (first_row - begin) * {tile.width}"
                    given = f"thread_block, {self._tile(tile)}, own_stored + {at}"
                    self.code.line(f"store_rows<{tile.width}>({given});")
            case When(body=body) if any(each in self.columns for each, _ in walk(body)):
                self.block(body)  # Every stored row is read, so none may be skipped.
            case _:
                super().statement(statement)


def define_tables(code: Code, deferral: Deferral) -> None:
    terms: list[Term] = []
    n_patches = 0
    with code.braces("__device__ const Piece pieces[] =", ";"):
        for piece in deferral.pieces:
            span = len(terms), len(terms) + len(piece.terms)
            code.line(_entry(n_patches, piece.start, piece.n_in, piece.n_out, *span))
            terms += piece.terms
            n_patches += piece.n_patches(deferral.side)
    with code.braces("__device__ const Term terms[] =", ";"):
        for term in terms:
            code.line(_entry(*term))
    code.line()


def _entry(*fields: int) -> str:
    return f"{{{', '.join(map(str, fields))}}},"
