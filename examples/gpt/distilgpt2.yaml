# Fine-tunes distilbert/distilgpt2. distilgpt2.py writes the model and the tokens.
model: out/distilgpt2.onnx
data:
  train: {inputs: out/tokens.bin}
  tokens: {context: 128}
  validation_split: 0.005
optimizer: {type: adamw, lr: 5e-5}
clip_grad_norm: 1
global_batch: 4
micro_batch: 2
steps: 30
evaluation: {every_steps: 10}
output: out/distilgpt2
