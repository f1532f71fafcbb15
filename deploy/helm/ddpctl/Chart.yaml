apiVersion: v2
name: ddpctl
description: Distributed training with the same result on any number of workers
version: 0.1.0
appVersion: 0.1.0
