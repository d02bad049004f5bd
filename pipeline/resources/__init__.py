"""What a run will need, worked out from the model's config before any weights are read."""
