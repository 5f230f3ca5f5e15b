"""Plain data that every layer shares, and the rule that turns it into JSON."""
