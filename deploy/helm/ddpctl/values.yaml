# docs/deploy.md says how to make the images and the Secrets.
imagePullSecrets: []

coordinator:
  image: ddpctl:cpu
  # The Secret with coordinator.pem, coordinator.key and tokens.
  secret: ddp-coordinator
  serviceType: ClusterIP
  storage: 30Gi
  storageClass: ""
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  extraArgs: []

worker:
  image: ddpctl:pytorch
  # The Secret with ca.pem and worker.token.
  secret: ddp-worker
  replicas: 2
  # A pod's GPUs, each with a worker. With 0, one worker takes the pod's cores.
  gpus: 0
  # Whether users' scripts may run.
  allowCommands: true
  # For objects, and as much again for Python environments.
  cacheBytes: 100GB
  sharedMemory: 4Gi
  resources:
    requests: {cpu: 4, memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  extraArgs: []

s3:
  # Prefixes, such as s3://datasets and s3://runs/team.
  readRoots: []
  writeRoots: []
  # A Secret whose key `credentials` is a file like ~/.aws/credentials. No job can read it.
  secret: ""
  region: ""
  # For a store other than Amazon's.
  endpoint: ""

# Instead of S3, or besides: an existing ReadWriteMany claim, which jobs find at /shared.
sharedClaim: ""

# Needs an adapter that offers Prometheus's ddp_workers_wanted as an external metric.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 16
