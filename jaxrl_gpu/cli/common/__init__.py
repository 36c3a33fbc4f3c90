"""What the commands share: flags, the progress display, process setup and clusters."""
