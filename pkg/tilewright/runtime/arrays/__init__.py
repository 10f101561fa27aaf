"""tw.Tensor, the arrays of other frameworks, and copies to and from the host."""
