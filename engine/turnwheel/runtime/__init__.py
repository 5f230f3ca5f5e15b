"""Everything that does I/O: the driver, the journal, leases, threads and plugins."""
