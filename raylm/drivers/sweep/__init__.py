"""Searching settings: which points to try, running their trials, and picking the best."""
