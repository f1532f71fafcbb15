apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: ddp-worker
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: ddpctl:cuda
                env:
                  - {name: DDP_DEVICE, value: "cuda:0"}
                resources:
                  requests: {cpu: 4, memory: 16Gi}
                  limits: {nvidia.com/gpu: 1}
