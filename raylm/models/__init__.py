"""The family contract and the families. They know nothing of files or of Ray."""
