"""From a kernel's description to a cubin that has passed the gates."""
