"""What the commands do: batches, the watcher, calibration, evaluation and the trial of a model."""
