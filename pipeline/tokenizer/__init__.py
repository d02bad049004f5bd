"""Making the target tokenizer."""
