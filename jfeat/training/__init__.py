"""Host loops: meshes, passes over rows, checkpoints and the run folder."""
