"""What the files that users keep have in common."""

import os
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any


def write_whole(path: pathlib.Path, parts: Iterable[str]) -> None:
    """A write that is cut off leaves the file that was there."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def differences(stored: Mapping[str, Any], given: Mapping[str, Any], names: Iterable[str]) -> str:
    """The settings that have changed, in words."""
    changed = [name for name in names if stored.get(name) != given.get(name)]
    return "; ".join(f"{name}={stored.get(name)!r}, not {given.get(name)!r}" for name in changed[:4])
