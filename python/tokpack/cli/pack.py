"""Pack a store's documents into rows, and print the accounts

examples:
  tokpack pack out/web --seq-len 4096
  tokpack pack out/chat --seq-len 8192 --strategy tight --overflow terminate --output out/chat.plan
"""

from argparse import ArgumentParser, Namespace

from .flags import add_packing, add_store, open_store, packing
from .output import report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--seq-len", type=int, required=True, metavar="N")
    add_packing(parser)
    parser.add_argument("--output", "-o", metavar="PLAN", help="save the plan in this file")


def run(arguments: Namespace) -> None:
    from .._plan import pack

    plan = pack(open_store(arguments), arguments.seq_len, **packing(arguments))
    if arguments.output:
        plan.save(arguments.output)
    stats = {**plan.stats, "efficiency": f"{plan.stats.efficiency:.3%}", "tokens_repeated": None}
    rows = [*((name, plan.options[name]) for name in ("seq_len", "strategy", "overflow")), *stats.items()]
    result = {**plan.options, **plan.stats, "fingerprint": plan.fingerprint, "output": arguments.output}
    report(arguments, result, [*rows, ("plan", arguments.output)])
