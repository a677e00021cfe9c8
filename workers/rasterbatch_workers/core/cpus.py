"""The CPUs that a process may run on."""

import os


def allowed_cpus() -> tuple[int, ...]:
    """Return the numbers of this process's CPUs; none where the system does not say."""
    return tuple(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ()
