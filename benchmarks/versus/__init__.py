"""make bench: each op beside its fastest peer and the roofline, timed in turns in one run."""
