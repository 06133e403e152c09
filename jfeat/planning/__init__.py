"""What a run would take on some devices: their rates, each stage's cost, and the best mesh."""
