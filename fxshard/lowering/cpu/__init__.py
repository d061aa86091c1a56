"""What makes a rank's graph faster on CPUs."""
