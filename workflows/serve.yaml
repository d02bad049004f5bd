# The same model, faster for one language and hardly larger: unused tokens go, and new ones shorten prompts and replies.
#   tokengraft run serve --model M --language L --corpus PATH
model: HuggingFaceTB/SmolLM2-135M-Instruct
tokenizer:
  mode: extend
  reading_share: 0.5    # of the source's time, what goes to reading prompts
corpus:
  retain_share: 0.2
