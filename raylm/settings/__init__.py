"""Typed settings, recipes and search spaces. Nothing here imports torch, so a mistake is reported at once."""
