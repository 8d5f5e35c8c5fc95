"""Pack a store's documents into rows, and print the accounts

examples:
  tokpack pack out/web --seq-len 4096
  tokpack pack out/web --seq-len 2048 4096 8192 --compare
  tokpack pack out/chat --seq-len 8192 --strategy tight --overflow terminate --output out/chat.plan
"""

from argparse import ArgumentParser, Namespace

from .flags import add_packing, add_store, open_store, packing
from .output import report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--seq-len", type=int, required=True, nargs="+", metavar="N", help="several go with --compare")
    parser.add_argument("--compare", action="store_true", help="print a table of every strategy and --seq-len")
    add_packing(parser)
    parser.add_argument("--output", "-o", metavar="PLAN", help="save the plan in this file")


def run(arguments: Namespace) -> None:
    from .._plan import pack

    if arguments.compare:
        return _compare(arguments)
    if len(arguments.seq_len) > 1:
        raise ValueError("several values of --seq-len need --compare")
    plan = pack(open_store(arguments), arguments.seq_len[0], output=arguments.output, **packing(arguments))
    stats = {**plan.stats, "efficiency": f"{plan.stats.efficiency:.3%}", "tokens_repeated": None}
    rows = [*((name, plan.options[name]) for name in ("seq_len", "strategy", "overflow")), *stats.items()]
    result = {**plan.options, **plan.stats, "fingerprint": plan.fingerprint, "output": arguments.output}
    report(arguments, result, [*rows, ("plan", arguments.output)])


def _compare(arguments: Namespace) -> None:
    from .._comparison import HEADER, cells, compare

    if arguments.strategy or arguments.output:
        raise ValueError("--compare tries every strategy and saves no plan, so it takes no --strategy or --output")
    results = compare(open_store(arguments), arguments.seq_len, **packing(arguments))
    table = [HEADER, *map(cells, results)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [(row[1], "  ".join(map(str.rjust, [row[0], *row[2:]], [widths[0], *widths[2:]]))) for row in table]
    report(arguments, {"comparison": results}, lines)
