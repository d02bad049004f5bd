"""What training can minimize beside the next-token loss."""
