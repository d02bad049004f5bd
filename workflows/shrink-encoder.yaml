# A multilingual encoder or classifier, cut down to the one language that it serves. The rows that stay are the source's.
#   tokengraft run shrink-encoder --model M --language L --corpus PATH
model: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
tokenizer:
  mode: prune
train:
  tokens: 0
