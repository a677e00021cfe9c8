"""The coroutines behind the public functions and the subcommands."""
