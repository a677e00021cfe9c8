"""The worker itself, and the messages between it and the scheduler."""
