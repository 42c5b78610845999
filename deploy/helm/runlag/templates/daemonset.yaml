{{- $scheme := empty .Values.tls.secretName | ternary "HTTP" "HTTPS" }}
{{- $secrets := include "runlag.secrets" . | fromJson }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "runlag.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "runlag.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (include "runlag.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "runlag.name" . }}
      automountServiceAccountToken: {{ .Values.podNames }}
      enableServiceLinks: false
      hostPID: {{ ne .Values.tier "metrics" }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ include "runlag.affinity" . }}
      containers:
        - name: agent
          {{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "runlag.args" . | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          ports:
            - { name: metrics, containerPort: {{ .Values.port }} }
            {{- if (.Values.api).enabled }}
            - name: api
              containerPort: {{ .Values.api.port }}
              {{- if .Values.api.hostPort }}
              hostPort: {{ .Values.api.port }}
              {{- end }}
            {{- end }}
          # The nodes that need the agent most are slow to answer, so the probes are patient.
          startupProbe:
            httpGet: { path: /readyz, port: metrics, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: metrics, scheme: {{ $scheme }} }
            periodSeconds: 30
            timeoutSeconds: 10
          livenessProbe:
            httpGet: { path: /healthz, port: metrics, scheme: {{ $scheme }} }
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # Kubernetes gives capabilities to no other user.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: {{ include "runlag.capabilities" . }}
            seccompProfile: {{ toJson .Values.seccompProfile }}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
            {{- if ne .Values.tier "metrics" }}
            # The runtimes' profile lets a container read only processes of the same profile.
            appArmorProfile: { type: Unconfined }
            {{- end }}
          volumeMounts:
            - { name: state, mountPath: /var/lib/runlag }
            - { name: socket, mountPath: /run/runlag }
            - { name: scratch, mountPath: /tmp }
            {{- range $folder, $_ := $secrets }}
            - { name: {{ $folder }}, mountPath: /run/{{ $folder }}, readOnly: true }
            {{- end }}
            {{- if eq .Values.tier "trace" }}
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
            {{- end }}
      volumes:
        - name: state
          hostPath: { path: {{ .Values.store.hostPath | quote }}, type: DirectoryOrCreate }
        - name: socket
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
        - name: scratch
          emptyDir: { sizeLimit: 1Gi }
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret: { secretName: {{ quote $secret }}, defaultMode: 256 }
        {{- end }}
        {{- if eq .Values.tier "trace" }}
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        {{- end }}
