# A draft model for speculative decoding: a small model takes a large one's tokenizer, padded size included,
# and learns the large model's next-token distribution. Pass the result to generate() as assistant_model.
#   tokengraft run draft-model --model SMALL --set tokenizer.from=LARGE --corpus PATH
model: EleutherAI/pythia-70m
tokenizer:
  mode: adopt
  from: HuggingFaceTB/SmolLM2-135M
train:
  teacher: "{tokenizer.from}"
  teacher_weight: 1.0
