"""Times each row of a workload beside its peers and the roofline, for `python -m tilewright bench`."""
