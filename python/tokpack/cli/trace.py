"""Name the documents in one step of a run

examples:
  tokpack trace run.yaml 41500
  tokpack trace run.yaml 41500 --state checkpoint-42000/tokpack_loader.json --dp-rank 3 --dp-world-size 8

Steps count from 0. Without --state, the run is taken to have skipped and excluded nothing, and to have the
default balance.
"""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from .._util.text import aligned, record_place
from ..errors import ArgumentError, MismatchError
from .flags import count
from .output import report_table

if TYPE_CHECKING:
    from .._load.loader import Loader
    from ..results import TracedPiece

HEADER = ["row", "source", "document", "start", "end", "origin", "columns"]
WORDS = [HEADER.index(name) for name in ("source", "origin", "columns")]


def add(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="RUN.yaml")
    parser.add_argument("step", type=count, metavar="STEP")
    parser.add_argument("--state", metavar="FILE", help="a loader's state as JSON, whose order is then followed")
    parser.add_argument("--dp-rank", type=int, metavar="N", help="with --dp-world-size, only that rank's rows")
    parser.add_argument("--dp-world-size", type=int, metavar="N")


def run(arguments: Namespace) -> None:
    from .._load.loader import Loader
    from .._run.run import Run

    if (arguments.dp_rank is None) != (arguments.dp_world_size is None):
        raise ArgumentError("pass both --dp-rank and --dp-world-size, or neither")
    planned = Run.load(arguments.file)
    loader = Loader(planned, dp_rank=0, dp_world_size=1)
    if arguments.state:
        _load_state(loader, Path(arguments.state))
    pieces = loader.trace(arguments.step, arguments.dp_rank, arguments.dp_world_size)
    table = [HEADER, *map(_cells, pieces)]
    if not any("columns" in piece for piece in pieces):
        table = [row[:-1] for row in table]
    result = {"step": arguments.step, "stage": planned.stage_at(arguments.step), "pieces": pieces}
    report_table(arguments, result, aligned(table, left=WORDS))


def _load_state(loader: "Loader", path: Path) -> None:
    try:
        state = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        cure = "Save one with json.dump(loader.state_dict(), file)"
        raise MismatchError(f"{path} is not JSON ({error}). {cure}", path=path, reason="damaged") from None
    is_from_stateful = isinstance(state, dict) and "state" in state
    try:
        (loader.stateful() if is_from_stateful else loader).load_state_dict(state)
    except MismatchError as error:
        raise MismatchError(f"{path}: {error}", path=path, reason=error.reason) from None


def _cells(piece: "TracedPiece") -> list[str]:
    return [
        str(piece["row"]),
        piece["source"] or "",
        *(str(number) for number in (piece["document"], piece["start"], piece["end"])),
        record_place(*piece["origin"]) if piece["origin"] else "",
        json.dumps(piece["columns"], ensure_ascii=False) if "columns" in piece else "",
    ]
