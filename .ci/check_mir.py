"""Fails if the compiler has dropped a comparison whose result tokpack's code still uses.

Rust 1.95 can do so to safe code that both branches on a `bool` and casts it to an integer (rust-lang/rust#158206).
The optimized MIR then reads a local that nothing assigns. The fix is to rewrite the cast as an `if`.
It reads the MIR that `make wheel` has left, by way of `emit-mir`.
"""

import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def functions_with_unassigned_bools(mir: str) -> list[str]:
    found = []
    for function in re.split(r"\n(?=fn )", mir):
        declared = set(re.findall(r"let (?:mut )?(_\d+): bool;", function))
        read = set(re.findall(r"(?:copy|move) (_\d+)\b", function))
        written = set(re.findall(r"(_\d+) = ", function)) | set(re.findall(r"mut (_\d+);", function))
        if declared & read - written:
            found.append(function.partition("\n")[0])
    return found


def main() -> None:
    faults = []
    for crate in (path.name.replace("-", "_").replace("tokpack_py", "_native") for path in ROOT.glob("rust/*")):
        newest = max(ROOT.glob(f"target/release/deps/{crate}*.mir"), key=os.path.getmtime)
        faults += functions_with_unassigned_bools(newest.read_text())
    sys.exit("miscompiled:\n" + "\n".join(faults) if faults else 0)


if __name__ == "__main__":
    main()
