# An 8B model on one 80 GB GPU. Sized by estimate: it has not been run on a GPU.
#   tokengraft run 8b --language L --corpus PATH
# For several GPUs, set train.processes and raise train.batch_size to match.
model: meta-llama/Llama-3.1-8B
precision: bf16
corpus:
  generated_tokens: 262144
tokenizer:
  vocab_size: 65536
  pretokenizer: qwen35  # llama.cpp has it, so the result can also be exported as GGUF
init:
  pad_to_multiple: 128
train:
  tokens: 50000000
  sequence_length: 1024
  batch_size: 8
  accumulation: 4
  learning_rate: 0.0003
  body: lora
  gradient_checkpointing: true
  checkpoint_steps: 200  # each takes about 10 GB
eval:
  passages: 200
  long_context: 4096
