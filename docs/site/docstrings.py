"""An extension of Griffe, which reads the source for the API pages. It makes them show what `help()` shows."""

import logging
import re
import runpy
from pathlib import Path
from typing import Any

import griffe
from tokpack import options
from tokpack._util.definitions import definitions

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
OPTIONS_PAGE = runpy.run_path(str(Path(__file__).parents[1] / "options.py"))


class FailOnWarning(logging.Handler):
    """Zensical's strict mode lets Griffe's warnings pass, such as that of an argument which does not exist."""

    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


logging.getLogger().addHandler(FailOnWarning(logging.WARNING))


class AsInHelp(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **unused: Any) -> None:
        """Fences the examples of a docstring, which Markdown would take for quotations."""
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_function(self, *, func: griffe.Function, **unused: Any) -> None:
        """Lists a function's `**options` in its docstring, as `checked_kwargs` does when the program runs."""
        for decorator in func.decorators:
            if func.docstring and (group := re.match(r"checked_kwargs\((\w+Options)", str(decorator.value))):
                func.docstring.value += "\n\n" + table_of_options(getattr(options, group[1]))

    def on_class(self, *, cls: griffe.Class, **unused: Any) -> None:
        """Lists the keys of a result in its docstring. They are too many to have a heading each."""
        if cls.docstring and (cls.module.name == "results" or cls.name == "PackStats"):
            keys = [key for owner in reversed([cls, *cls.mro()]) for key in owner.members.values() if key.is_attribute]
            cls.docstring.value += "\n\n" + table_of_keys(keys)


def table_of_keys(keys: list[Any]) -> str:
    rows = [f"| `{key.name}` | `{key.annotation}` | {key.docstring.value if key.docstring else ''} |" for key in keys]
    return "\n".join(["| Key | Type | Meaning |", "|---|---|---|", *rows])


def table_of_options(group: Any) -> str:
    rows = map(OPTIONS_PAGE["row"], definitions(group).values())
    return "\n".join(["**Options:**", "", "| Option | Default | Meaning |", "|---|---|---|", *rows])
