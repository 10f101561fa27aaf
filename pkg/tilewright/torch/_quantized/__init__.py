"""patch's rules for quantised layers, whose weights it repacks in place."""
