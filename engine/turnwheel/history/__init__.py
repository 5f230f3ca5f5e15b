"""Reading the past: history, diffs, replay, and runs as files."""
