"""Which variants ship, by the cost model and by measurements."""
