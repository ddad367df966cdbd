"""What is done with a finished run: generate, evaluate, export, report."""
