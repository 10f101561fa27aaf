"""What an op is written against. Nothing here needs the driver or a C module."""
