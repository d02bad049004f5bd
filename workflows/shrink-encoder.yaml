# A multilingual encoder or classifier, cut down to the one language that it serves. The source supplies the labels.
#   tokengraft run shrink-encoder --model M --language L --corpus PATH --set tokenizer.vocab_size=16384
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
tokenizer:
  mode: prune
