"""What an agent is made of: tools, limits and hooks."""
