"""What works on runs from beside them: watchers, workers and upkeep."""
