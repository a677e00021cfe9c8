"""The objects that a job reads, found in a manifest or by listing."""
