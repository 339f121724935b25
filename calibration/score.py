"""Scores the package's CostModel on recorded profiles, and on published timings.

python calibration/score.py [TIMINGS_FOLDER] [--profile FILE]...

Exits 1 if the published timings miss their bar. README.md gives the protocol and the sources.
"""

import argparse
import sys
from pathlib import Path

import published
import recorded


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("timings", nargs="?", type=Path, help="the folder of published timings")
    parser.add_argument("--profile", action="append", type=Path, help="a recorded profile")
    arguments = parser.parse_args()
    try:
        if arguments.profile or not arguments.timings:
            committed = sorted((Path(__file__).parent / "profiles").glob("*.json"))
            for path in arguments.profile or committed:
                recorded.report(path)
        return 0 if arguments.timings is None or published.report(arguments.timings) else 1
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
