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
            containers:
              - name: worker
                env:
                  - {name: DDP_DEVICE, value: cpu}
                resources:
                  limits: {cpu: 4, memory: 8Gi}
