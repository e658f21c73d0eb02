"""The surroundings in which users' code is loaded: what it can import, and where its `.start()` calls go."""

import importlib
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from tracegrade.errors import ConfigError, TracegradeError

if TYPE_CHECKING:
    from tracegrade.scoring import Scorer


class Recording:
    """Stands in for the registry while code loads. Otherwise each load would register a new version."""

    def __init__(self) -> None:
        self.scorers: dict[str, Scorer] = {}
        self.originals: list[Scorer] = []  # whose registered copies are in `scorers`
        self.any_started = False


recording: ContextVar[Recording | None] = ContextVar("tracegrade_recording", default=None)

_lock = threading.RLock()
_imported: dict[str, tuple[str, object]] = {}  # users' modules that a load brought in: their file and its stamp
_last_folders: tuple[str, ...] = ()


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    ours = os.path.dirname(os.path.dirname(__file__))
    return tuple(os.path.join(folder, "") for folder in (*folders, ours))


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to Python, an installed package or tracegrade, rather than to the user."""
    return os.path.join(path, "").startswith(_installed_folders()) or "tracegrade_collector" in path.split(os.sep)


def folders_of(path: str) -> tuple[str, ...]:
    """Where a scorer file's neighbours are."""
    return tuple(dict.fromkeys(map(os.path.dirname, (path, os.path.realpath(path)))))


@contextmanager
def loading(folders: Sequence[str], *, fresh: bool = False) -> Iterator[Recording]:
    """Let code import from `folders`, as they are now. With `fresh`, unchanged modules run again too."""
    global _last_folders
    with _lock:
        if fresh or tuple(folders) != _last_folders or any(stamp(file) != was for file, was in _imported.values()):
            for name in _imported:
                sys.modules.pop(name, None)
            _imported.clear()
            importlib.invalidate_caches()
        _last_folders = tuple(folders)
        before = set(sys.modules)
        sys.path[:0] = folders
        # Cached bytecode is keyed by size and whole seconds, so it can hide a quick edit.
        writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        token = recording.set(recorded := Recording())
        try:
            yield recorded
        finally:
            recording.reset(token)
            sys.dont_write_bytecode = writes_bytecode
            for folder in folders:
                if folder in sys.path:
                    sys.path.remove(folder)
            # A scorer may import a neighbour only when it is called.
            sys.path += [folder for folder in folders if folder not in sys.path]
            _track(sys.modules.keys() - before, tuple(os.path.join(folder, "") for folder in folders))


def _track(names: set[str], folders: tuple[str, ...]) -> None:
    for name in names:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
        if file.endswith(".py") and file.startswith(folders) and not is_installed(file):
            _imported[name] = file, stamp(file)


def stamp(file: str) -> object:
    try:
        stat = os.stat(file)
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def explained(error: BaseException, subject: str) -> ConfigError:
    """One message for whatever users' code raised: the last of their lines that ran, and the cause."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, frame.lineno) for frame in frames if not frame.filename.startswith("<")]
    cause = cause_of(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        cause = f"{type(error).__name__}: {error.msg}"
    for file, line in reversed(places):
        if not is_installed(file):
            where = f"line {line}" if file == subject else f"{file}, line {line}"
            return ConfigError(f"Cannot load {subject}: {where}: {cause}")
    return ConfigError(f"Cannot load {subject}: {cause}")


def cause_of(error: BaseException) -> str:
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        problems = (
            ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
            for problem in error.errors()
        )
        return f"{error.title}: {'; '.join(problems)}"
    if isinstance(error, SystemExit):
        return 'it exits the program. Put script code under `if __name__ == "__main__":`.'
    return str(error) if isinstance(error, TracegradeError) else f"{type(error).__name__}: {error}"
