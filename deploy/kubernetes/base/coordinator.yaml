apiVersion: v1
kind: Service
metadata:
  name: ddp-coordinator
spec:
  selector: {app: ddp-coordinator}
  ports:
    - {name: grpc, port: 7470}
    - {name: https, port: 7471}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ddp-coordinator
spec:
  serviceName: ddp-coordinator
  replicas: 1
  selector:
    matchLabels: {app: ddp-coordinator}
  template:
    metadata:
      labels: {app: ddp-coordinator}
    spec:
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
        - name: coordinator
          image: ddpctl:cpu
          command: [ddp-coordinator]
          args:
            - --listen=0.0.0.0:7470
            - --http=0.0.0.0:7471
            - --state=/var/lib/ddpctl/coordinator.db
            - --tls-cert=/run/ddpctl/coordinator.pem
            - --tls-key=/run/ddpctl/coordinator.key
            - --tokens=/run/ddpctl/tokens
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: https, containerPort: 7471}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/ddpctl}
            - {name: secrets, mountPath: /run/ddpctl, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: ddp-coordinator, defaultMode: 0440}
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 30Gi}
