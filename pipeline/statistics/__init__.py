"""What can be counted in a corpus or read off hidden states. Both `fitted` and training build on these."""
