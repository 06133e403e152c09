"""The run folder: settings, checkpoints, metrics and the model file."""
