"""Pack a store's documents into rows, and print the accounts

examples:
  tokpack pack out/web --seq-len 4096
  tokpack pack out/chat --seq-len 8192 --strategy tight --overflow terminate --output out/chat.plan
"""

from argparse import ArgumentParser, Namespace

from .flags import add_store, given, open_store
from .output import report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--seq-len", type=int, required=True, metavar="N")
    parser.add_argument("--strategy", choices=("best-fit", "tight", "next-fit", "concat"), help="default: best-fit")
    parser.add_argument(
        "--overflow",
        choices=("auto", "split", "truncate", "terminate", "drop", "error"),
        help="for documents longer than --seq-len (default: drop chats, split text)",
    )
    parser.add_argument("--seed", default="0", help="an integer, or none to shuffle nothing (default: 0)")
    parser.add_argument("--max-documents", type=int, metavar="N", help="the most pieces in a row")
    parser.add_argument("--align", type=int, metavar="N", help="start each piece at a multiple of N")
    parser.add_argument("--window", type=int, metavar="N", help="pack N documents at a time")
    parser.add_argument("--output", "-o", metavar="PLAN", help="save the plan in this file")


def run(arguments: Namespace) -> None:
    from .._plan import pack

    seed = None if arguments.seed.lower() == "none" else int(arguments.seed)
    options = given(arguments, "strategy", "overflow", "max_documents", "align", "window")
    plan = pack(open_store(arguments), arguments.seq_len, seed=seed, **options)
    if arguments.output:
        plan.save(arguments.output)
    stats = {**plan.stats, "efficiency": f"{plan.stats.efficiency:.3%}", "tokens_repeated": None}
    rows = [*((name, plan.options[name]) for name in ("seq_len", "strategy", "overflow")), *stats.items()]
    result = {**plan.options, **plan.stats, "fingerprint": plan.fingerprint, "output": arguments.output}
    report(arguments, result, [*rows, ("plan", arguments.output)])
