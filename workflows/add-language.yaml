# A new language for a translation model, learned from sentence pairs and started from a related one that it has.
#   tokengraft run add-language --model M --language L --set corpus.parallel=PAIRS --set translation.like=RELATED
model: facebook/nllb-200-distilled-600M
tokenizer:
  mode: extend
corpus:
  retain_share: 0.25
