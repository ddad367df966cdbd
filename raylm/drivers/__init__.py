"""What each command does, from its settings to its result, and what the terminal and trackers show."""
