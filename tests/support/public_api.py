"""Describes tokpack's public names, arguments and flags.

`python tests/support/public_api.py tests/data/public-api.json` records those of the installed release.
"""

import argparse
import importlib
import inspect
import json
import re
import sys
from pathlib import Path
from unittest import mock

MODULES = ["tokpack", "tokpack.errors", "tokpack.hf", "tokpack.reference", "tokpack.compat.modelopt"]
SCRIPTS = ["tokpack.cli", "tokpack.compat.megatron", "tokpack.compat.modelopt"]
# They take their frameworks' arguments, and the frameworks call their methods.
ADAPTERS = {"tokpack.hf": "Trainer", "tokpack.lightning": "DataModule", "tokpack.titan": "DataLoader"}
PROTOCOLS = ["__len__", "__getitem__", "__iter__", "__call__"]


def public_objects():
    """Yields each public function and class, and each member of those classes, with its dotted name."""
    for module in map(importlib.import_module, MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                yield from ((f"{module.__name__}.{name}.{member}", each) for member, each in members(value).items())


def adapters():
    """Yields each adapter's class with its dotted name."""
    for module, name in ADAPTERS.items():
        yield f"{module}.{name}", getattr(importlib.import_module(module), name)


def members(cls):
    """Returns a class's methods and properties and, as None, the attributes that it declares or assigns."""
    found = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("tokpack"):
            continue
        assigned = re.findall(r"self\.([a-z]\w*)(?=[:,]| =)", inspect.getsource(base))
        found |= dict.fromkeys([*assigned, *inspect.get_annotations(base)])
        found |= {name: getattr(cls, name) for name in vars(base) if name in PROTOCOLS or not name.startswith("_")}
    return {name: value for name, value in found.items() if name in PROTOCOLS or not name.startswith("_")}


def arguments(function):
    """Returns each argument's position, if it has one, and its default, if it has one."""
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        described[name] = {}
        if parameter.kind != parameter.KEYWORD_ONLY:
            described[name]["position"] = position
        if parameter.default is not parameter.empty:
            described[name]["default"] = repr(parameter.default)
    return described


def is_called_by_users(name, value):
    # Stores and plans come from functions, and exceptions and batches take what their built-in bases do.
    if inspect.isclass(value):
        return not issubclass(value, BaseException | dict) and not name.endswith(("TokenStore", "Plan"))
    return inspect.isfunction(value) or inspect.ismethod(value)


def parsers():
    """Yields each command's name and parser."""
    for script in SCRIPTS:
        stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
        with stop as parse:
            try:
                importlib.import_module(script).main([])
            except SystemExit:
                parser = parse.call_args.args[0]
        if script == "tokpack.cli":
            # Its `main` builds only the command in use.
            parser = importlib.import_module(script).build_parser()
        yield script, parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                yield from ((f"{script} {name}", command) for name, command in action.choices.items())


def flags(parser):
    described = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for flag in action.option_strings or [f"argument {positionals.index(action)}"]:
            described[flag] = {
                "values": action.nargs,
                "required": action.required,
                "choices": sorted(action.choices or []),
            }
    return described


def describe():
    names = {name: arguments(value) if is_called_by_users(name, value) else {} for name, value in public_objects()}
    names |= {name: arguments(adapter.__init__) for name, adapter in adapters()}
    return {"names": names, "commands": {name: flags(parser) for name, parser in parsers()}}


def save(description, path):
    """Writes JSON with one name or command on a line."""
    sections = []
    for section, entries in description.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(entries.items()))
        sections.append(f'"{section}": {{\n{lines}\n}}')
    Path(path).write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    save(describe(), sys.argv[1])
