"""Is a transplant worth it? Measures of a tokenizer, and of its embeddings."""
