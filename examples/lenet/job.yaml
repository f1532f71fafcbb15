# LeNet on Fashion-MNIST, from Debian's dataset-fashion-mnist package.
name: lenet
model: lenet.onnx
data:
  train:
    inputs: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    labels: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  test:
    inputs: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
    labels: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
  normalize: {mean: [0.5], std: [0.5]}
loss: cross_entropy
optimizer: {type: sgd, lr: 0.02, momentum: 0.9}
global_batch: 256
micro_batch: 32
epochs: 20
shuffle: true
seed: 1
workers: 2
device: auto
output: out/lenet
