"""The options that the commands which run kernels have in common."""

import argparse


def _tolerance(text: str) -> tuple[str, tuple[float, float]]:
    try:
        dtype, numbers = text.split("=")
        relative, absolute = map(float, numbers.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like float32=1e-4,1e-5") from None
    return dtype, (relative, absolute)


def add_tolerances(parser: argparse.ArgumentParser) -> None:
    """As `tolerances`, a list of the items that `Runtime` takes."""
    parser.add_argument(
        "--tolerance",
        dest="tolerances",
        metavar="DTYPE=REL,ABS",
        type=_tolerance,
        action="append",
        default=[],
        help="how far a kernel's elements may be from the framework's; may be repeated",
    )
