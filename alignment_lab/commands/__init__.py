"""One module a command: all orchestration, and the public Python functions."""
