"""The one training loop, and all that it keeps in a run folder."""
