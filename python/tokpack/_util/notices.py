"""Tells the user of something: by a warning that points at the caller's own code, or in the `tokpack` log."""

import os
import sys
import warnings
from typing import Any

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_log_settings: dict[str, Any] = {}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns from the line that called into tokpack, however deep this call is."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def log(message: str) -> None:
    """Logs a warning."""
    # Most jobs log nothing, and this import is a tenth of their start.
    import logging

    if _log_settings:
        logging.basicConfig(**_log_settings)
        _log_settings.clear()
    logging.getLogger("tokpack").warning("%s", message)


def configure_log(**settings: Any) -> None:
    """Has `logging.basicConfig` called with these settings, before the first message."""
    _log_settings.update(settings)
