# Trainers' traffic is not encrypted, and NCCL's is not authenticated: only workers reach workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ddp-worker
spec:
  podSelector:
    matchLabels: {app: ddp-worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: ddp-worker}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ddp-coordinator
spec:
  podSelector:
    matchLabels: {app: ddp-coordinator}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7470}, {port: 7471}]
