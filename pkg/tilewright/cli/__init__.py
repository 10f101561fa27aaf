"""The commands of `python -m tilewright`, one module each."""
