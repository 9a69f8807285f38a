"""What every job that sends load stands on: its session, its measurements and its budget."""
