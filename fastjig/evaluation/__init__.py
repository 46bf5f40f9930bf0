"""From a trained network to a run's results, scores and threshold."""
