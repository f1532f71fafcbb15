apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ddp-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ddp-worker
spec:
  replicas: 2
  # A new pod would wait for the GPU that the old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: ddp-worker}
  template:
    metadata:
      labels: {app: ddp-worker}
    spec:
      # SIGTERM drains the worker, and a checkpoint may take two minutes.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        runAsGroup: 7470
        fsGroup: 7470
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: ddpctl:cpu
          command: [ddp-worker]
          args:
            - --coordinator=ddp-coordinator:7470
            - --ca=/run/ddpctl/ca.pem
            - --token-file=/run/ddpctl/worker.token
            - --name=$(POD_NAME)
            - --host=$(NODE_NAME)
            - --advertise=$(POD_IP)
            - --write-root=/shared
            - --health=0.0.0.0:7472
            - --log-format=json
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: XDG_STATE_HOME, value: /var/lib/ddpctl}
          ports:
            - {name: health, containerPort: 7472}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: health}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: secrets, mountPath: /run/ddpctl, readOnly: true}
            - {name: state, mountPath: /var/lib/ddpctl}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: ddp-shared}
        - name: secrets
          secret: {secretName: ddp-worker, defaultMode: 0440}
        - {name: state, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        # A container's own 64 MB is too little for NCCL.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
