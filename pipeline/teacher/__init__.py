"""What the source model makes of a text: where to start it, what each token costs, and its states and predictions."""
