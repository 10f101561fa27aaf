"""Running a kernel on test cases and judging its results: what `check` and the tuner share."""
