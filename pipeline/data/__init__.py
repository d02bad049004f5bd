"""Text as training and counting take it: samples, token streams and windows."""
