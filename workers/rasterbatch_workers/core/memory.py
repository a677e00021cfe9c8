"""Keeping the units of one worker within its memory."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from rasterbatch_workers.core.errors import ObjectError, Reason


def too_large(uri: str, what: str, needed_bytes: int, memory_bytes: int) -> ObjectError:
    """Return the error for something that needs more than a worker's `memory_bytes`."""
    detail = (
        f"{what} needs {needed_bytes // 2**20 + 1}MiB, and each worker has "
        f"{memory_bytes // 2**20}MiB to work with; raise --memory, or use fewer --processes"
    )
    return ObjectError(uri, Reason.TOO_LARGE, detail)


class ByteBudget:
    """Limits the bytes that threads have reserved, admitting the threads in order of arrival."""

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = self._free_bytes = total_bytes
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, threading.Event]] = deque()

    @contextlib.contextmanager
    def reserve(self, size_bytes: int) -> Iterator[None]:
        """Block until `size_bytes` are free. A reservation larger than the budget runs alone."""
        size_bytes = min(size_bytes, self.total_bytes)
        admission = None
        with self._lock:
            if self._waiting or size_bytes > self._free_bytes:
                admission = threading.Event()
                self._waiting.append((size_bytes, admission))
            else:
                self._free_bytes -= size_bytes
        if admission:
            admission.wait()
        try:
            yield
        finally:
            with self._lock:
                self._free_bytes += size_bytes
                while self._waiting and self._waiting[0][0] <= self._free_bytes:
                    needed_bytes, admitted = self._waiting.popleft()
                    self._free_bytes -= needed_bytes
                    admitted.set()
