apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "runlag.metadata" . | nindent 2 }}
automountServiceAccountToken: false
{{- if .Values.podNames }}
{{- $role := printf "%s:%s" .Release.Namespace (include "runlag.name" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "runlag.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role | quote }}
  labels:
    {{- include "runlag.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role | quote }} }
subjects:
  - kind: ServiceAccount
    name: {{ include "runlag.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
