# SmolLM2-135M learns to read Ukrainian in a few minutes on two cores. Needs the `demo` extra.
model: HuggingFaceTB/SmolLM2-135M
language: uk
corpus:
  train: {dataset: ua-gec}  # UA-GEC, by Grammarly, CC BY 4.0; read from its package, with no dataset hub
  generated_tokens: 8192
tokenizer:
  vocab_size: 8192
eval:
  passages: 12
  samples: 2
