# SmolLM2-135M gets Ukrainian tokens, with every setting at its default. Needs the `demo` extra.
model: HuggingFaceTB/SmolLM2-135M
language: uk
corpus:
  train: {dataset: ua-gec}  # UA-GEC, by Grammarly, CC BY 4.0; read from its package, with no dataset hub
