"""The driver, its devices, streams and tensor maps."""
