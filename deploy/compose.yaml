# A secured cluster on one host; see docs/deploy.md.
name: ddpctl

x-container: &container
  # Compose mounts secrets with their owner and mode unchanged.
  user: ${DDP_USER:?set DDP_USER to the uid:gid that owns deploy/secrets}
  init: true
  cap_drop: [ALL]
  restart: unless-stopped

services:
  coordinator:
    <<: *container
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    image: ddpctl:cpu
    command:
      - ddp-coordinator
      - --listen=0.0.0.0:7470
      - --http=0.0.0.0:7471
      - --state=/state/coordinator.db
      - --tls-cert=/run/secrets/coordinator.pem
      - --tls-key=/run/secrets/coordinator.key
      - --tokens=/run/secrets/tokens
    ports: ["7470:7470", "7471:7471"]
    secrets: [coordinator.pem, coordinator.key, tokens]
    volumes: ["./state:/state"]

  worker:
    <<: *container
    build: {context: .., dockerfile: deploy/Dockerfile, target: pytorch}
    image: ddpctl:pytorch
    command:
      - ddp-worker
      - --coordinator=coordinator:7470
      - --ca=/run/secrets/ca.pem
      - --token-file=/run/secrets/worker.token
      - --write-root=/shared
      - --cache=/tmp/cache
      - --allow-commands
    environment: {XDG_STATE_HOME: /tmp/state}
    depends_on: [coordinator]
    secrets: [ca.pem, worker.token]
    volumes: ["./shared:/shared"]
    shm_size: 4gb
    stop_grace_period: 150s

secrets:
  ca.pem: {file: secrets/ca.pem}
  coordinator.pem: {file: secrets/coordinator.pem}
  coordinator.key: {file: secrets/coordinator.key}
  tokens: {file: secrets/tokens}
  worker.token: {file: secrets/worker.token}
