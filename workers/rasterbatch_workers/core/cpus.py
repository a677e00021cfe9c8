"""The CPUs that a process may run on."""

import os


def allowed_cpus() -> tuple[int, ...]:
    """Return the CPUs that this process may use, or () if the system cannot report them."""
    return tuple(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ()
