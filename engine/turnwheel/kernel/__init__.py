"""The state machine and its decisions. Nothing here does I/O or reads a clock."""
