"""Reads a table of numbers as a spreadsheet, pandas or NumPy saved it, or says why it cannot."""

import argparse
import csv
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

#: In order of preference, as a file with semicolons may have commas in its numbers.
DELIMITERS = "\t;|, "
#: For each decimal mark. The other mark, a space or an apostrophe may group the thousands.
NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
#: A spreadsheet's #N/A, #DIV/0! or #### is a missing value, and does not start a comment.
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")
REMARK = re.compile(r"(?<=\d)\s+#\s.*")
#: What pandas calls an index that has no name.
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|index|level_0")


class Row(NamedTuple):
    line: int
    cells: list[str]


def add_options(parser):
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's, if it is not UTF-8")
    parser.add_argument("--decimal", choices=NUMBERS, help="the decimal mark, if it is in doubt")
    parser.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row is one"
    )


class Table:
    """`rows` of text, all of one width. The first may be a header: the caller knows best."""

    def __init__(self, path, encoding="utf-8-sig", decimal=None):
        self.path, self.decimal = path, decimal
        try:
            lines = Path(path).expanduser().read_text(encoding).split("\n")
            self.delimiter = max(DELIMITERS, key=lambda each: count_numbers(split(lines, each)))
        except UnicodeError as error:
            self.refuse(f'{error}; save it as "CSV UTF-8", or pass --encoding (cp1252, utf-16)')
        except (OSError, LookupError, csv.Error) as error:
            self.refuse(f"it cannot be read: {error}")
        rows = split(lines, self.delimiter)
        if not count_numbers(rows):
            self.refuse("it must hold numbers, but " + ("has none" if rows else "is empty"))
        self.rows = self._rectangle(self._without_notes(rows))
        self._restore_header(lines)
        if len(self.rows) < 2 or len(self.rows[0].cells) < 2:
            self.refuse("it must have at least two rows and two columns")

    def refuse(self, cause, row=None):
        raise SystemExit(f"{self.path}{f', line {row.line}' if row else ''}: {cause}")

    def _without_notes(self, rows):
        """Less any titles above and footnotes below: text that does not span the table."""
        width = Counter(len(filled(row)) for row in rows if count_numbers([row])).most_common()[0][
            0
        ]

        def is_note(row, widest):
            return len(filled(row)) <= widest and not re.match(r"[-+.,]?\d", filled(row)[0])

        first, last = 0, len(rows) - 1
        while first < last:
            # Straight above the numbers, several cells of text are a header, even if a short one.
            is_above_numbers = count_numbers([rows[first + 1]]) > 1
            if not is_note(rows[first], 1 if is_above_numbers else width - 1):
                break
            first += 1
        while first < last and is_note(rows[last], 1):
            last -= 1
        for row in rows[:first] + rows[last + 1 :]:
            print(f"skipping line {row.line}, {' '.join(filled(row))!r}")
        return rows[first : last + 1]

    def _rectangle(self, rows):
        """Less the columns that are empty throughout."""
        used = sorted({index for row in rows for index, cell in enumerate(row.cells) if cell})
        for row in rows:
            if len(row.cells) <= used[-1]:
                wide = next(each for each in rows if any(each.cells[used[-1] :]))
                self.refuse(
                    f"it has {len(row.cells)} cells, {filled(row)!r:.60}, but line {wide.line} has "
                    f"{used[-1] + 1}; give every row a cell for each column",
                    row,
                )
        return [Row(line, [cells[index] for index in used]) for line, cells in rows]

    def _restore_header(self, lines):
        """np.savetxt writes its header as a comment."""
        line, cells = self.rows[0]
        if line > 1 and all(map(is_number, cells)) and COMMENT.match(above := lines[line - 2]):
            for _, labels in split([above.lstrip("# ")], self.delimiter):
                if len(labels) == len(cells):
                    self.rows.insert(0, Row(line - 1, labels))

    def numbers(self, rows, columns):
        """These cells as an array, all read with the one decimal mark that suits them."""
        cells = [(row, row.cells[column]) for row in rows for column in columns]
        if not cells:
            self.refuse("it must hold numbers, but has only labels")
        for row, cell in cells:
            if not is_number(cell):
                found = f"has {cell!r}" if cell else "has an empty cell"
                self.refuse(f"it must hold numbers, but {found}; correct or delete the row", row)
        mark = self.decimal or self._decimal_mark(cells)
        for row, cell in cells:
            if not np.isfinite(value(cell, mark)):
                self.refuse(f"{cell!r} is no number with the decimal mark {mark!r}; retype it", row)
        return np.reshape([value(cell, mark) for _, cell in cells], (len(rows), -1))

    def _decimal_mark(self, cells):
        everywhere = [cell for row in self.rows for cell in row.cells]
        point, comma = (sum(bool(NUMBERS[m].fullmatch(c)) for c in everywhere) for m in ".,")
        if point != comma:
            return "." if point > comma else ","
        for row, cell in cells:
            # Where points group thousands, commas and spaces do not separate cells.
            is_plain = self.delimiter in ", " and "," not in cell
            if not is_plain and abs(value(cell, ".") - value(cell, ",")) > 0:
                self.refuse(
                    f"{cell!r} may be {value(cell, '.'):g} or {value(cell, ','):g}; "
                    f"pass --decimal . for the first or --decimal , for the second",
                    row,
                )
        return "."


def split(lines, delimiter):
    """The rows that hold anything."""
    lines = ("" if COMMENT.match(line) else REMARK.sub("", line) for line in lines)
    reader = csv.reader(
        (line.replace("\u2212", "-") + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
    )
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def filled(row):
    return [cell for cell in row.cells if cell]


def is_number(cell):
    return any(pattern.fullmatch(cell) for pattern in NUMBERS.values())


def is_text(rows, column):
    return not any(is_number(row.cells[column]) for row in rows)


def count_numbers(rows):
    return sum(is_number(cell) for row in rows for cell in row.cells)


def value(cell, mark):
    """NaN if it is no number with this decimal mark."""
    if not NUMBERS[mark].fullmatch(cell):
        return np.nan
    return float(re.sub(rf"[^-+\deE{mark}]", "", cell).replace(mark, "."))


def is_monotonic(values):
    steps = np.diff(values)
    return (steps > 0).all() or (steps < 0).all()


def is_even(values):
    """Whether they are equally spaced, but for rounding to a few digits."""
    steps = np.diff(values)
    return is_monotonic(values) and np.allclose(steps, steps[:1], rtol=0.05, atol=0)
