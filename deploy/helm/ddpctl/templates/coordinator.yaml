apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector: {app: "{{ .Release.Name }}-coordinator"}
  ports:
    - {name: grpc, port: 7470}
    - {name: https, port: 7471}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  serviceName: {{ .Release.Name }}-coordinator
  replicas: 1
  selector:
    matchLabels: {app: "{{ .Release.Name }}-coordinator"}
  template:
    metadata:
      labels: {app: "{{ .Release.Name }}-coordinator"}
    spec:
      {{- include "ddpctl.pod" . | nindent 6 }}
      containers:
        - name: coordinator
          image: {{ quote .Values.coordinator.image }}
          command: [ddp-coordinator]
          args:
            - --listen=0.0.0.0:7470
            - --http=0.0.0.0:7471
            - --state=/var/lib/ddpctl/coordinator.db
            - --tls-cert=/run/ddpctl/coordinator.pem
            - --tls-key=/run/ddpctl/coordinator.key
            - --tokens=/run/ddpctl/tokens
            - --log-format=json
            {{- range .Values.coordinator.extraArgs }}
            - {{ quote . }}
            {{- end }}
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
          resources: {{ toJson .Values.coordinator.resources }}
          {{- include "ddpctl.container" . | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/ddpctl}
            - {name: secrets, mountPath: /run/ddpctl, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: {{ quote .Values.coordinator.secret }}, defaultMode: 0440}
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.coordinator.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.coordinator.storage }}}
