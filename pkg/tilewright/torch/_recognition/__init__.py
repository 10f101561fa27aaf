"""Finds out what a module computes, by running its code on terms that write down each step."""
