"""What a loader asks of the thing that it walks through, which is a blend of datasets or a `Run`."""

import abc
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from .. import _native
from .._store.store import TokenStore
from ..errors import MismatchError
from ..options import RowFormat

# The rows of a run that has no end.
ENDLESS = 2**63

Own = TypeVar("Own", bound="Schedule")


class StepShape(NamedTuple):
    """The size of a stretch of steps."""

    first_step: int
    seq_len: int
    batch_size: int


class Schedule(abc.ABC):
    """Says where a run stands, and which rows each of its steps has. A row's position counts skipped rows too."""

    step: int
    """The number of the next batch."""
    stores: dict[str, TokenStore]
    format: RowFormat
    share_prefix: bool
    has_boundaries: bool
    """Whether a row may hold documents that must not see each other."""
    repeats: dict[str, float]
    shapes: list[StepShape]
    """One for each stage."""
    has_own_epochs = True
    """False if a trainer may decide the length of the run."""

    @property
    @abc.abstractmethod
    def steps(self) -> int | None:
        """The steps of the whole run, or None if it has no end."""

    @abc.abstractmethod
    def shape_at(self, step: int) -> StepShape:
        """Returns the size of a step. Beyond the run's end, it is that of the last."""

    @abc.abstractmethod
    def rows_at(self, step: int) -> range:
        """Returns the positions of a step's rows. A short last step has fewer than its batch size."""

    def end_row(self, steps: int) -> int:
        """Returns the position after the last row of that many steps."""
        return self.rows_at(steps - 1).stop if steps else 0

    @abc.abstractmethod
    def skipped_rows(self) -> list[range]:
        """Returns the positions that skips pass over, in order."""

    @abc.abstractmethod
    def order(self) -> tuple[_native.Order, list[str]]:
        """Returns the order of the rows that are to come, and the names of its sources."""

    @abc.abstractmethod
    def stretch(self, rows: range) -> tuple[_native.Stretch, list[str]]:
        """Returns any rows of one step, and the names of their sources. It leaves `order` undisturbed."""

    @abc.abstractmethod
    def advance(self) -> None:
        """Moves past one step."""

    @abc.abstractmethod
    def seek(self, step: int) -> None:
        """Makes that step the next."""

    @abc.abstractmethod
    def skip(self, batches: int) -> None:
        """Passes over the rows of that many batches. Raises `ValueError` if there are too few."""

    @abc.abstractmethod
    def skipped_before(self, step: int) -> int:
        """Returns how many rows were passed over just before that step."""

    @abc.abstractmethod
    def state(self) -> Any:
        """Returns the state. `docs/format.md` specifies each kind."""

    @abc.abstractmethod
    def restored(self: Own, state: Mapping[str, Any]) -> Own:
        """Returns a schedule that goes on from a saved state. This one is left as it is."""

    @abc.abstractmethod
    def _identity(self, name: str) -> Mapping[str, Any]:
        """Returns what a source's data must match. The first call reads some of it."""

    def take_trainer_settings(self, epochs: int | None, seed: int) -> None:  # noqa: B027
        """Takes a trainer's epochs and seed, each unless it has its own. A `Run` always has both."""

    def end_after(self, steps: int) -> None:  # noqa: B027
        """Ends with the epoch in which that many more steps end, unless it has its own epochs."""

    def prepare_state(self) -> None:
        """Reads what a state needs from buckets, so that one can be saved during an outage."""
        for name, store in self.stores.items():
            if store._native.is_remote:
                self._identity(name)

    def frozen(self: Own) -> Own:
        """Returns a copy that stays where this one is now. Moves replace lists, so the two can share them."""
        return copy.copy(self)


KINDS_OF_STATE = {"tokpack-loader": "a Loader of PackedDatasets", "tokpack-run": "a Loader of a Run"}


def check_kind(state: Any, format: str, version: int) -> None:
    """Raises `MismatchError` unless the state has that format and version."""
    found = state.get("format") if isinstance(state, Mapping) else None
    if not isinstance(found, str) or found not in KINDS_OF_STATE:
        raise MismatchError(
            "this is not the state of a tokpack Loader. Pass what its state_dict() returned", reason="unsupported"
        )
    if found != format:
        raise MismatchError(
            f"the state is from {KINDS_OF_STATE[found]}, and this is {KINDS_OF_STATE[format]}. The two have different "
            "orders, so go on with the kind that saved it, or start anew",
            reason="unsupported",
        )
    if state.get("version") != version:
        raise MismatchError(
            f"the state has format version {state.get('version')}, not {version}. Upgrade tokpack",
            reason="newer_format",
        )
