"""The objects that users hold: an agent, and the runs of a store."""
