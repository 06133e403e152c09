"""Learning layers from crops."""
