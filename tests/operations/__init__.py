"""Records, reports, platform settings and the doctor."""
