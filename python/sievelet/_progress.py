"""Progress of long steps, on the standard error stream."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: A step that is over sooner prints nothing.
QUIET_SECONDS = 2.0
_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 15.0


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def progress(items: Collection[T], label: str, enabled: bool = True) -> Iterator[T]:
    """Yields `items`. A terminal gets one line that is redrawn, and a log a line now and then."""
    stream = sys.stderr
    if not enabled or stream is None:
        yield from items
        return
    redraws = stream.isatty()
    start = time.monotonic()
    due = start + QUIET_SECONDS
    shown = False
    try:
        for done, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            if done == 1:  # which often pays for the others' set-up, such as calibration
                first_done = now
            if now < due and not (shown and done == len(items)):
                continue
            line = f"{label}: {done}/{len(items)} in {_clock(now - start)}"
            if 1 < done < len(items):
                line += f", {_clock((now - first_done) * (len(items) - done) / (done - 1))} left"
            stream.write(f"\r{line}\033[K" if redraws else f"{line}\n")
            stream.flush()
            due = now + (_TERMINAL_SECONDS if redraws else _LOG_SECONDS)
            shown = True
    finally:
        if shown and redraws:
            stream.write("\n")


def in_parallel(
    work: Callable[[T], R],
    items: Collection[T],
    label: str | None = None,
    *,
    threads: int | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[R]:
    """`work` on each item, by default on all cores, with progress if there is a `label`. It is for
    native calls, which release the GIL. `meanwhile` runs on this thread."""
    if threads == 1:
        meanwhile()
        return [work(item) for item in progress(items, label or "", bool(label))]
    pool = ThreadPoolExecutor(threads or len(os.sched_getaffinity(0)))
    try:
        futures = [pool.submit(work, item) for item in items]
        meanwhile()
        return [future.result() for future in progress(futures, label or "", bool(label))]
    finally:
        pool.shutdown(cancel_futures=True)
