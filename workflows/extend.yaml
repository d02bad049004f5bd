# More tokens for a chat model, or for a language that the model knows. Old ids and input rows stay as they are.
#   tokengraft run extend --model M --language L --corpus PATH
model: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer:
  mode: extend
corpus:
  retain_share: 0.2
