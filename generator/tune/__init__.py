"""make tune. Only `prepare` needs the compilers; the rest runs wherever the package and cuda-python do."""
