# Fine-tunes timm/resnet18.a1_in1k on a folder of images. prepare.py writes all three files.
model: out/resnet18.onnx
init: out/pretrained.safetensors
freeze: [conv1, bn1, layer1]
data:
  train: {inputs: out/images}
  validation_split: 0.2
  resize: 104
  crop: 96
  augment: {random_crop: true, flip: true}
  normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
loss_options: {label_smoothing: 0.1}
optimizer:
  type: adamw
  lr: 0.001
  groups:
    - {match: fc, lr: 0.005}
schedule: {type: cosine, warmup_steps: 10}
global_batch: 32
micro_batch: 16
epochs: 3
output: out/resnet18
