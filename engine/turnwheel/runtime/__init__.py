"""Everything that does I/O: drivers, leases, plugins and the public objects over them."""
