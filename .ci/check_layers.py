"""Fails if the top-level modules of a crate import each other in a cycle. Cargo holds only the crates to that."""

import graphlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def first_names(paths: str) -> set[str]:
    """Returns the first name of each path in `name::rest` or `{name::rest, other}`."""
    if paths.startswith("{"):
        paths = paths[1:]
        while (shallower := re.sub(r"\{[^{}]*\}", "", paths)) != paths:
            paths = shallower
        return set(re.findall(r"(?:^|,)\s*(\w+)", paths.partition("}")[0]))
    return set(re.findall(r"^\w+", paths))


def imports_by_module(source: Path) -> dict[str, set[str]]:
    """Returns the other top-level modules that each one names, directly or through what `lib.rs` exports."""
    modules = {path.stem for path in source.iterdir()} - {"lib"}
    homes = {module: module for module in modules}
    for module, names in re.findall(r"use (?:self::)?(\w+)::([^;]+);", (source / "lib.rs").read_text()):
        if module in modules:
            homes |= dict.fromkeys(re.findall(r"(\w+)\s*(?:,|}|$)", names), module)
    imports: dict[str, set[str]] = {module: set() for module in modules}
    for file in source.rglob("*.rs"):
        module = Path(file.relative_to(source).parts[0]).stem
        code = re.sub(r"//.*", "", file.read_text())
        for paths in re.findall(r"crate::(?=([^;]*))", code) if module != "lib" else []:
            imports[module] |= {homes[name] for name in first_names(paths) if name in homes} - {module}
    return imports


def main() -> None:
    for source in sorted(ROOT.glob("rust/*/src")):
        try:
            graphlib.TopologicalSorter(imports_by_module(source)).prepare()
        except graphlib.CycleError as error:
            sys.exit(f"{source.parent.name} has a cycle: {' <- '.join(error.args[1])}")


if __name__ == "__main__":
    main()
