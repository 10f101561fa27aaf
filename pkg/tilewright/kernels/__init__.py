"""Per op and instruction family: the description of a kernel."""
