# A GPT over bytes. small_gpt.py writes the model and the text.
name: small-gpt
model: out/small_gpt.onnx
data:
  train: {inputs: out/text.bin}
  tokens: {context: 128, dtype: uint8}
  validation_split: 0.01
optimizer:
  type: adamw
  lr: 0.002
  betas: [0.9, 0.95]
  groups:
    - {match: ['*.bias', '*.norm', '*.mlp.0', blocks.4], weight_decay: 0}
schedule: {type: cosine, warmup_steps: 30, final_factor: 0.1}
clip_grad_norm: 1
global_batch: 16
steps: 300
evaluation: {every_steps: 100}
output: out/small-gpt
