# A sweep: one run for each method and size. Stages that runs have in common are built once.
#   tokengraft run compare-methods --language L --corpus PATH && tokengraft compare compare-methods
model: EleutherAI/pythia-70m
tokenizer:
  mode: replace
matrix:
  init.method: [fitted, retok, focus]
  tokenizer.vocab_size: [4096, 8192]
