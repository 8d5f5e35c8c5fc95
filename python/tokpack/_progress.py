"""Shows a job's progress on standard error: a bar in a terminal, plain lines in a log."""

import sys
import time
from typing import Any

# A job that is over by then is spared the import of the bar.
BAR_AFTER_SECONDS = 0.5
LINE_EVERY_SECONDS = 10.0


class ProgressDisplay:
    """`enabled=None` shows progress only in a terminal or a notebook."""

    def __init__(self, enabled: bool | None, label: str = "tokenizing") -> None:
        self._is_live = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._enabled = self._is_live if enabled is None else enabled
        self._label = label
        self._start = self._last_line = time.monotonic()
        self._bar: Any = None

    def show(self, done_bytes: int, total_bytes: int, detail: str) -> None:
        now = time.monotonic()
        if self._enabled and self._is_live and now - self._start > BAR_AFTER_SECONDS:
            self._bar = self._bar or _start_bar(self._label)
            self._bar.update(self._bar.task_ids[0], completed=done_bytes, total=total_bytes or None, detail=detail)
        elif self._enabled and now - self._last_line > LINE_EVERY_SECONDS:
            self._last_line = now
            of_total = f" of {total_bytes / 1e6:,.0f}" if total_bytes else ""
            rate = done_bytes / 1e6 / (now - self._start)
            print(f"{self._label}: {done_bytes / 1e6:,.0f}{of_total} MB, {rate:,.0f} MB/s, {detail}", file=sys.stderr)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def _start_bar(label: str) -> Any:
    from rich import console, progress

    bar = progress.Progress(
        label,
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        "{task.fields[detail]}",
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(label, detail="")
    bar.start()
    return bar
