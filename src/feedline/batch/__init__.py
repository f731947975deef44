"""What a loader is asked for, what comes back, and how samples become a batch."""
