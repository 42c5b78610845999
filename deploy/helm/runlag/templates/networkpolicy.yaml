{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "runlag.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "runlag.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.from }}
      ports:
        - { port: {{ .Values.port }}, protocol: TCP }
    {{- if and (.Values.api).enabled .Values.networkPolicy.apiFrom }}
    - from: {{ toJson .Values.networkPolicy.apiFrom }}
      ports:
        - { port: {{ .Values.api.port }}, protocol: TCP }
    {{- end }}
  {{- if .Values.podNames }}
  egress:
    {{- range .Values.networkPolicy.apiServerPorts }}
    - ports: [{ port: {{ . }}, protocol: TCP }]
    {{- end }}
  {{- end }}
{{- end }}
