"""One file for each feature: its changes, decisions, events and wording."""
