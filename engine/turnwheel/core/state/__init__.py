"""A run in memory: the sum of its snapshots. Only changes write to it."""
