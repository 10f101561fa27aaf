"""Makes the wheel."""
