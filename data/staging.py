"""Output that appears whole or not at all."""

import fcntl
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from notes import Problem


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other jobs out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Problem(f"another job is writing to {folder}; choose another folder") from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder, whose files move into `folder` unless an error or a signal comes."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))

    def stop(number: int, _: Any) -> None:
        """The process ends here, because a library may catch an exception or wait on it."""
        shutil.rmtree(partial, ignore_errors=True)
        os.write(2, b"\nstopped; nothing was written\n")
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield partial
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)
        for path in sorted(partial.iterdir()):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(partial)
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def staged_new(folder: Path) -> Iterator[Path]:
    """Locks a folder, rejects it unless it is new or empty, and stages its files with `staged`."""
    with locked(folder):
        if any(folder.iterdir()):
            raise Problem(f"{folder} is not empty; name a new folder")
        with staged(folder) as partial:
            yield partial
