"""Checks the keywords of public functions, and shows their options in `help()`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from ..errors import ArgumentTypeError
from .definitions import definitions
from .text import suggestion

Function = TypeVar("Function", bound=Callable[..., Any])


def checked_kwargs(
    group: Any = None, name: str | None = None, advice: Mapping[str, str] | None = None
) -> Callable[[Function], Function]:
    """Makes a public function refuse an unknown keyword, and offer the closest that it knows.

    `group` is the type of its `**options`, if it has any. They are added to its signature and its docstring.
    `name` is what its callers know it as, where that is not its own name.
    `advice` says what to do in place of a keyword that other libraries have.
    """

    def decorate(function: Function) -> Function:
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        known = frozenset([*parameters, *(definitions(group) if group else ())])

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for keyword in keywords:
                if keyword not in known:
                    cure = f". {advice[keyword]}" if advice and keyword in advice else suggestion(keyword, known)
                    raise ArgumentTypeError(
                        f"{name or _public_name(function)}() got an unexpected keyword argument {keyword!r}{cure}"
                    )
            return function(*arguments, **keywords)

        if group:
            _add_options(checked, group)
        return cast(Function, checked)

    return decorate


def _public_name(function: Callable[..., Any]) -> str:
    *owners, name = function.__qualname__.split(".")
    return owners[-1] if name in ("__init__", "__new__") else name


def _add_options(function: Any, group: Any) -> None:
    """Adds each option of `group` to a function's signature, in place of `**options`, and to its docstring."""
    # The command line has no use for this module, which is slow to import.
    import inspect

    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    lines = [inspect.cleandoc(function.__doc__ or ""), "", "Options:"]
    for name, annotation, option in definitions(group).values():
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)
        )
        lines.append(f"    {name}={option.default!r}: {option.meaning}.")
    function.__signature__ = signature.replace(parameters=parameters)
    function.__doc__ = "\n".join(lines).lstrip()
