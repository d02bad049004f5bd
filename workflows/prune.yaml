# A smaller model for one language or domain: tokens that it hardly uses go, with their rows.
#   tokengraft run prune --model M --language L --corpus PATH
model: HuggingFaceTB/SmolLM2-135M
tokenizer:
  mode: prune
train:
  tokens: 0
