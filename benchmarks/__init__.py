"""Measurements beside the peers. None of them is a test."""
