"""Which objects a job has: from a manifest, else by listing."""
