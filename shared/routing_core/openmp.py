"""Keeping torch's idle threads from slowing the scheduler's."""

import ctypes
import sys

_SOFT_PAUSE = 1


def release_idle_threads() -> None:
    """End the calling thread's OpenMP workers; torch starts them again when it next needs them.

    Each thread that has run torch keeps workers. Once there are more of them than cores, GNU OpenMP puts all
    to sleep between operators, and waking them adds about half to the time of a decoding step.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)
