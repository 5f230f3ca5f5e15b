"""One module for each wire format. None of them does I/O."""
