{{- $worker := .Values.worker }}
{{- $gpus := int $worker.gpus }}
{{- $several := gt $gpus 1 }}
{{- if not (or .Values.s3.readRoots .Values.s3.writeRoots .Values.sharedClaim) }}
{{- fail "Jobs would have nowhere to read from. Set s3.writeRoots, or sharedClaim." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-worker
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  # A new pod would wait for the GPU that the old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: "{{ .Release.Name }}-worker"}
  template:
    metadata:
      labels: {app: "{{ .Release.Name }}-worker"}
    spec:
      # SIGTERM drains the worker, and a checkpoint may take two minutes.
      terminationGracePeriodSeconds: 150
      {{- include "ddpctl.pod" . | nindent 6 }}
      nodeSelector: {{ toJson $worker.nodeSelector }}
      {{- $tolerations := $worker.tolerations }}
      {{- $resources := deepCopy $worker.resources }}
      {{- if $gpus }}
      {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
      {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      containers:
        - name: worker
          image: {{ quote $worker.image }}
          command: {{ ternary "[bash, /scripts/start.sh]" "[ddp-worker]" $several }}
          args:
            - --coordinator={{ .Release.Name }}-coordinator:7470
            - --ca=/run/ddpctl/ca.pem
            - --token-file=/run/ddpctl/worker.token
            - --host=$(NODE_NAME)
            - --advertise=$(POD_IP)
            - --cache=/var/cache/ddpctl
            - --cache-bytes={{ $worker.cacheBytes }}
            - --log-format=json
            {{- if not $several }}
            - --name=$(POD_NAME)
            - --device={{ ternary "cuda:0" "cpu" (eq $gpus 1) }}
            - --health=0.0.0.0:7472
            {{- end }}
            {{- if $worker.allowCommands }}
            - --allow-commands
            {{- end }}
            {{- range .Values.s3.readRoots }}
            - {{ print "--read-root=" . | quote }}
            {{- end }}
            {{- range .Values.s3.writeRoots }}
            - {{ print "--write-root=" . | quote }}
            {{- end }}
            {{- if .Values.s3.secret }}
            - --s3-credentials=/run/s3/credentials
            {{- end }}
            {{- if .Values.sharedClaim }}
            - --write-root=/shared
            {{- end }}
            {{- range $worker.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: XDG_STATE_HOME, value: /var/lib/ddpctl}
            - {name: GPUS, value: {{ quote $gpus }}}
            {{- with .Values.s3.region }}
            - {name: AWS_REGION, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.s3.endpoint }}
            - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
            {{- end }}
          ports:
            - {name: health, containerPort: 7472}
          {{- range $probe, $path := dict "startup" "healthz" "readiness" "readyz" "liveness" "healthz" }}
          {{ $probe }}Probe:
            {{- if $several }}
            exec: {command: [bash, /scripts/probe.sh, {{ $path }}]}
            {{- else }}
            httpGet: {path: /{{ $path }}, port: health}
            {{- end }}
            timeoutSeconds: 5
            failureThreshold: {{ ternary 12 6 (eq $probe "startup") }}
          {{- end }}
          resources: {{ toJson $resources }}
          {{- include "ddpctl.container" . | nindent 10 }}
          volumeMounts:
            - {name: secrets, mountPath: /run/ddpctl, readOnly: true}
            - {name: state, mountPath: /var/lib/ddpctl}
            - {name: cache, mountPath: /var/cache/ddpctl}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if .Values.s3.secret }}
            - {name: s3, mountPath: /run/s3, readOnly: true}
            {{- end }}
            {{- if .Values.sharedClaim }}
            - {name: shared, mountPath: /shared}
            {{- end }}
            {{- if $several }}
            - {name: scripts, mountPath: /scripts, readOnly: true}
            {{- end }}
      volumes:
        - name: secrets
          secret: {secretName: {{ quote $worker.secret }}, defaultMode: 0440}
        - {name: state, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        # A container's own 64 MB is too little for NCCL.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ quote $worker.sharedMemory }}}}
        {{- with .Values.s3.secret }}
        - name: s3
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.sharedClaim }}
        - name: shared
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
{{- if $several }}
        - name: scripts
          configMap: {name: "{{ .Release.Name }}-worker-scripts"}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-worker-scripts
data:
  {{- (.Files.Glob "files/*.sh").AsConfig | nindent 2 }}
{{- end }}
