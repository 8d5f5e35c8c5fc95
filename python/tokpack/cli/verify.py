"""Check every byte of a store, and compare its boundaries with a scan for EOS

examples:
  tokpack verify out/web
  tokpack verify out/web --against-transformers
  tokpack verify cache/token_ids_part_0000.npy --eos-id 100257 --vocab-size 100278 --seq-len 4096
"""

from argparse import ArgumentParser, Namespace

from .flags import add_store, open_store, row_tokens
from .output import Row, report


def add(parser: ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument(
        "--seq-len", type=row_tokens, metavar="N", help="count what a scanning trainer would cut off at N"
    )
    parser.add_argument("--vocab-size", type=int, metavar="N", help="for files that do not record it")
    parser.add_argument(
        "--against-transformers",
        action="store_true",
        help="also check that AutoTokenizer gives the same ids for a sample of the source records",
    )


def run(arguments: Namespace) -> None:
    result = open_store(arguments).verify(
        seq_len=arguments.seq_len,
        vocab_size=arguments.vocab_size,
        against_transformers=arguments.against_transformers,
        progress=not arguments.quiet,
    )
    rows: list[Row] = [("store", f"{arguments.store} is sound")]
    rows += [(name, value) for name, value in result.items() if name not in ("scan", "transformers")]
    if compared := result.get("transformers"):
        rows.append(("transformers", "{class} gives the same ids for {compared:,} {sample}".format(**compared)))
    if (scan := result["scan"]) is None:
        rows.append(("a scan for EOS", "not tried; pass --eos-id"))
    elif not any(scan.values()):
        rows.append(("a scan for EOS", "finds the same documents"))
    else:
        rows.append(("a scan for EOS", "would find other documents"))
        rows += [(f"  {name}", value) for name, value in scan.items() if value]
    report(arguments, result, rows)
