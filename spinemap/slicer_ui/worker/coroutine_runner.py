"""Scheduling of coroutines on Qt's event loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import qt
import slicer

from spinemap.slicer_ui.worker.coroutines import UiCoroutine


class CoroutineRunner:
    """A scheduler that runs one coroutine at a time from Qt's event loop.

    Args:
        report_errors: A context manager factory that reports the exception that ends a coroutine.
    """

    def __init__(self, report_errors: Callable[[], AbstractContextManager[None]]) -> None:
        self._report_errors = report_errors
        self._coroutine: UiCoroutine | None = None

    @property
    def is_busy(self) -> bool:
        """Return whether a coroutine has steps left to run."""
        return self._coroutine is not None

    def start_coroutine(self, coroutine: UiCoroutine) -> None:
        """Schedule `coroutine` for the next event loop iteration, replacing any running coroutine."""
        self._coroutine = coroutine
        qt.QTimer.singleShot(0, lambda: self._run_step(coroutine))

    def cancel_coroutine(self) -> None:
        """Skip the remaining steps of the running coroutine."""
        self._coroutine = None

    def _run_step(self, coroutine: UiCoroutine) -> None:
        if coroutine is not self._coroutine:
            return
        try:
            with slicer.util.RenderBlocker():  # render once, instead of after each change to the scene
                delay_ms = next(coroutine) or 0
            qt.QTimer.singleShot(delay_ms, lambda: self._run_step(coroutine))
        except Exception as error:
            if coroutine is self._coroutine:
                self._coroutine = None
            if not isinstance(error, StopIteration):
                with self._report_errors():  # entered only on error, because it shows the wait cursor
                    raise
