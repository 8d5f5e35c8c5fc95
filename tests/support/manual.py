"""Runs a page of the manual from top to bottom, as a reader would, and compares the output that it shows.

    python tests/support/manual.py PAGE ENVIRONMENT

What a page holds means this:

    ```python, ```sh        Is run. A page's Python blocks share their variables.
    ```text                 Is the output of the block before. Spacing is free, and `...` stands for anything.
    ```yaml file=run.yaml   Is saved under that name, whatever the language.
    <!-- setup CODE -->     Is Python that the reader need not see.
    <!-- needs NAME -->     The blocks from here on run in that one of `ENVIRONMENTS`.

A warning or an error must be part of the output that is shown.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import tokpack

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# Each has a test that runs its pages. `make` is for the commands that `.ci/run` itself runs.
ENVIRONMENTS = ("dev", "trainers", "titan", "cluster", "make")
PART = re.compile(
    r"^```(?P<language>\w*)(?: file=(?P<file>\S+))?\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"|^<!-- setup\n(?P<setup>.*?)^-->"
    r"|^<!-- needs (?P<environment>\w+) -->",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Block:
    line: int
    environment: str
    language: str
    code: str
    file: str | None = None
    output: str | None = None


def blocks_of(page):
    text, environment = page.read_text(), "dev"
    for part in PART.finditer(text):
        line = text.count("\n", 0, part.start()) + 1
        if part["environment"]:
            environment = part["environment"]
        elif part["setup"]:
            yield Block(line, environment, "python", part["setup"])
        else:
            yield Block(line, environment, part["language"], part["code"], part["file"], part["output"])


def pages_for(environment):
    return [page for page in PAGES if any(block.environment == environment for block in blocks_of(page))]


def matches(shown, printed):
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(printed.split())) is not None


def run_python(code, variables):
    """Returns what the code prints, and whether that includes a warning or an error of tokpack's."""
    printed, notices = io.StringIO(), []

    def show(notice):
        notices.append(notice)
        print(f"{type(notice).__name__}: {notice}")

    def show_warning(warning, category, filename, *unused):
        # tokpack's warnings point at the caller.
        if filename == "<manual>":
            show(warning)

    with contextlib.redirect_stdout(printed), warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            exec(compile(code, "<manual>", "exec"), variables)
        except tokpack.TokpackError as error:
            show(error)
    return printed.getvalue(), bool(notices)


def run_shell(code):
    """Does the same for commands."""
    done = subprocess.run(["bash", "-e", "-c", code], capture_output=True, text=True, timeout=600)
    notices = [line for line in done.stderr.splitlines(keepends=True) if line.startswith("tokpack:")]
    assert done.returncode == 0 or any("tokpack: error" in line for line in notices), done.stdout + done.stderr
    return "".join(notices) + done.stdout, bool(notices)


def differences(page, environment):
    """Runs the page's blocks in the current folder, and yields each whose output is wrong, with the real one."""
    variables = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.environment != environment:
            continue
        if block.file:
            Path(block.file).write_text(block.code)
            continue
        printed, has_notice = run_shell(block.code) if block.language == "sh" else run_python(block.code, variables)
        if has_notice if block.output is None else not matches(block.output, printed):
            yield block, printed


def check(page, environment, folder):
    """Runs a page in a new process, in a folder that has only `examples/`."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    variables = {**os.environ, "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    command = [sys.executable, __file__, page, environment]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]


if __name__ == "__main__":
    wrong = differences(Path(sys.argv[1]), sys.argv[2])
    sys.exit("".join(f"\nThe block at line {block.line} prints:\n{printed}" for block, printed in wrong) or 0)
