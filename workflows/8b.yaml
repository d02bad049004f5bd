# An 8B model on one 80 GB GPU. It knows most languages, so it keeps its tokens and gains 8,192.
#   tokengraft run 8b --language L --corpus PATH
# For several GPUs, set train.processes; the batch is shared among up to eight.
model: meta-llama/Llama-3.1-8B
precision: bf16
corpus:
  generated_tokens: 262144
tokenizer:
  mode: extend
  vocab_size: 136448
init:
  pad_to_multiple: 128
train:
  tokens: 4000000
  sequence_length: 512
  batch_size: 8
eval:
  passages: 200
  prompts: 60
  long_context: 4096
