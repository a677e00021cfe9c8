"""Running a work list on workers, within the limits of memory, requests and cost."""
