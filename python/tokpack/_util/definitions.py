"""Reads the groups of `tokpack.options`, and checks given options against them."""

import functools
import types
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from ..options import Option
from .arguments import boolean, choice, integer
from .counts import byte_count, row_length, token_count


class Definition(NamedTuple):
    """One key of a group."""

    name: str
    annotation: Any
    option: Option

    @property
    def alternatives(self) -> tuple[Any, ...]:
        """The members of its union type, or its one type."""
        is_union = get_origin(self.annotation) in (Union, types.UnionType)
        return get_args(self.annotation) if is_union else (self.annotation,)

    @property
    def kind(self) -> Any:
        """Its type apart from None. It is `object` where it has several, which the option's stage tells apart."""
        kinds = [kind for kind in self.alternatives if kind is not types.NoneType]
        return kinds[0] if len(kinds) == 1 else object

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def checked(self, value: Any) -> Any:
        """Returns `value` in its plain Python type. Raises `ValueError` or `TypeError` if it does not suit."""
        if value is None and types.NoneType in self.alternatives:
            return None
        if self.choices:
            return choice(self.name, value, self.kind)
        if self.name == "seq_len":
            return row_length(value)
        if self.option.unit:
            count = token_count if self.option.unit == "tokens" else byte_count
            return count(self.name, value, self.option.minimum, self.option.maximum)
        if self.kind is int:
            return integer(self.name, value, self.option.minimum, self.option.maximum)
        if self.kind is bool:
            return boolean(self.name, value)
        return value


@functools.cache
def definitions(group: Any) -> dict[str, Definition]:
    """Returns the options of a group, by name."""
    return {name: Definition(name, *get_args(annotated)) for name, annotated in group.__annotations__.items()}


def default(group: Any, name: str) -> Any:
    return definitions(group)[name].option.default


def select_options(group: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the given options that belong to `group`."""
    return {name: value for name, value in given.items() if name in definitions(group)}


def resolve_options(group: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every option of `group`: checked where it is given, and else its default."""
    return {
        name: definition.checked(given[name]) if name in given else definition.option.default
        for name, definition in definitions(group).items()
    }
