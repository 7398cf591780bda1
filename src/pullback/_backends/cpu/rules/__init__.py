"""What the cpu back end does for each op."""
