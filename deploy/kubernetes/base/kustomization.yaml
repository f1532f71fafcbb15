# Needs the Secrets ddp-coordinator and ddp-worker; see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ddpctl
resources: [coordinator.yaml, workers.yaml, network-policy.yaml]
