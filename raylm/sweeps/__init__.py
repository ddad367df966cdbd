"""Sweeps: a space of settings, the points drawn from it, and the record of their trials."""
