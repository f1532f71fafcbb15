# Trainers' traffic is not encrypted, and NCCL's is not authenticated: only workers reach workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-worker
spec:
  podSelector:
    matchLabels: {app: "{{ .Release.Name }}-worker"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: "{{ .Release.Name }}-worker"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  podSelector:
    matchLabels: {app: "{{ .Release.Name }}-coordinator"}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7470}, {port: 7471}]
