# A new tokenizer for a language that the model hardly knows.
#   tokengraft run new-language --model M --language L --corpus PATH
# Without --corpus, a sample of the language's Wikipedia is streamed.
model: HuggingFaceTB/SmolLM2-135M
tokenizer:
  mode: replace
train:
  tokens: 100000
eval:
  control: true  # also train the source with its own tokenizer, to tell the transplant's gain from the training's
