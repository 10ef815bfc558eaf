"""Hints to Linux's C libraries, which spare time and memory. Elsewhere they do nothing."""

import ctypes
import mmap
import sys

_SOFT_PAUSE = 1


def release_idle_threads() -> None:
    """End the calling thread's OpenMP workers; torch starts them again when it next needs them.

    Each thread that has run torch keeps workers. Once there are more of them than cores, GNU OpenMP puts all
    to sleep between operators, and waking them adds about half to the time of a decoding step.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)


def return_free_memory() -> None:
    """glibc holds on to what a thread has freed, and the next thread may be given another pool."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def discard_pages(address: int, size: int) -> None:
    """Give up the whole pages in a range that will not be read again."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
