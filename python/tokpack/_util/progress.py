"""Shows progress on standard error: a bar in a terminal, plain lines in a log."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterator
from typing import Any

# A job that is over by then is spared the import of the bar.
BAR_AFTER_SECONDS = 0.5
LINE_EVERY_SECONDS = 10.0


class ProgressDisplay:
    """Shows how far some work has come. `enabled=None` does so only in a terminal or a notebook."""

    def __init__(self, enabled: bool | None, label: str = "tokenizing", unit: str = "MB") -> None:
        self._is_live = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._enabled = self._is_live if enabled is None else enabled
        self._label = label
        self._unit = unit
        self._start = self._pass_start = self._last_line = time.monotonic()
        self._done = 0.0
        self._bar: Any = None

    def show(self, done: float, total: float, detail: str = "") -> None:
        """Updates the display. A total of 0 is unknown."""
        now = time.monotonic()
        if done < self._done:
            self._pass_start = now
        self._done = done
        if not self._enabled or now - self._start < BAR_AFTER_SECONDS:
            return
        amount = f"{done:,.0f}{f' of {total:,.0f}' if total else ''} {self._unit}"
        rate = f"{done / (now - self._pass_start):,.0f} {self._unit}/s" if now > self._pass_start else ""
        text = ", ".join(filter(None, [amount, rate, detail])) if done or total else f"{now - self._start:.0f} s"
        if self._is_live:
            self._bar = self._bar or _start_bar(self._label)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None, text=text)
        elif now - self._last_line > LINE_EVERY_SECONDS:
            self._last_line = now
            print(f"{self._label}: {text}", file=sys.stderr)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


_current: contextvars.ContextVar[ProgressDisplay | None] = contextvars.ContextVar("progress", default=None)


@contextlib.contextmanager
def progress_bar(label: str, enabled: bool | None = None) -> Iterator[None]:
    """Shows the progress of the core's calls within the block. Of nested blocks, the outermost decides."""
    if _current.get():
        yield
        return
    with contextlib.closing(ProgressDisplay(enabled, label, "documents")) as display:
        token = _current.set(display)
        try:
            yield
        finally:
            _current.reset(token)


def show_documents(done: int, total: int) -> None:
    """Updates the display of the `progress_bar` block, if there is one. The core calls it too."""
    if display := _current.get():
        display.show(done, total)


def _start_bar(label: str) -> Any:
    from rich import console, progress

    columns = label, progress.BarColumn(), "{task.fields[text]}", progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(label, text="")
    bar.start()
    return bar
