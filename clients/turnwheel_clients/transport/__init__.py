"""The one HTTP transport, shared by every wire format."""
