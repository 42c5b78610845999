{{- define "runlag.name" -}}
{{ contains "runlag" .Release.Name | ternary .Release.Name (printf "%s-runlag" .Release.Name) }}
{{- end }}

{{- define "runlag.selector" -}}
app.kubernetes.io/name: runlag
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "runlag.labels" -}}
{{ include "runlag.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "runlag.metadata" -}}
name: {{ include "runlag.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "runlag.labels" . | nindent 2 }}
{{- end }}

{{- define "runlag.capabilities" -}}
{{- $needed := list "BPF" "PERFMON" }}
{{- if ne .Values.tier "metrics" }}
{{- $needed = concat $needed (list "SYS_PTRACE" "DAC_READ_SEARCH" "CHECKPOINT_RESTORE" "SYSLOG") }}
{{- end }}
{{- if eq .Values.tier "trace" }}
{{- $needed = append $needed "IPC_LOCK" }}
{{- end }}
{{- concat $needed .Values.extraCapabilities | uniq | toJson }}
{{- end }}

{{/* The user's affinity, without virtual nodes. Terms are alternatives, so each gets the exclusion. */}}
{{- define "runlag.affinity" -}}
{{- $excluded := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $excluded) }}
{{- end }}
{{- merge $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) | toJson }}
{{- end }}

{{/* The Secrets that the agent reads, by the folder in /run that each is mounted on. */}}
{{- define "runlag.secrets" -}}
{{- $secrets := dict }}
{{- with .Values.tls.secretName }}
{{- $_ := set $secrets "tls" . }}
{{- end }}
{{- if (.Values.api).enabled }}
{{- $name := include "runlag.name" . }}
{{- $_ := set $secrets "api-token" (.Values.api.tokenSecretName | default (print $name "-api-token")) }}
{{- $_ := set $secrets "api-tls" (.Values.api.tlsSecretName | default (print $name "-api-tls")) }}
{{- with .Values.api.clientCaSecretName }}
{{- $_ := set $secrets "api-client-ca" . }}
{{- end }}
{{- end }}
{{- toJson $secrets }}
{{- end }}

{{/* The agent's flags. A setting that the chart makes itself is refused here, not on every node. */}}
{{- define "runlag.args" -}}
{{- $flags := dict "tier" .Values.tier "store-size" .Values.store.size }}
{{- $_ := set $flags "listen" (printf "$(POD_IP):%d" (int .Values.port)) }}
{{- if .Values.podNames }}
{{- $_ := set $flags "node-name" "$(NODE_NAME)" }}
{{- end }}
{{- if .Values.tls.secretName }}
{{- $_ := merge $flags (dict "tls-cert" "/run/tls/tls.crt" "tls-key" "/run/tls/tls.key") }}
{{- end }}
{{- if .Values.tls.verifyClients }}
{{- $_ := required "tls.verifyClients needs tls.secretName" .Values.tls.secretName }}
{{- $_ := set $flags "tls-client-ca" "/run/tls/ca.crt" }}
{{- end }}
{{- if (.Values.reports).enabled }}
{{- $_ := merge $flags (dict "report-log" "-" "report-host" "$(NODE_NAME)") }}
{{- end }}
{{- if (.Values.api).enabled }}
{{- $api := .Values.api }}
{{- if eq (int $api.port) (int .Values.port) }}
{{- fail "api.port and port must differ" }}
{{- end }}
{{- $_ := set $flags "api-listen" (printf (contains ":" $api.address | ternary "[%s]:%d" "%s:%d") $api.address (int $api.port)) }}
{{- $_ := set $flags "api-token-file" "/run/api-token/token" }}
{{- $_ := merge $flags (dict "api-tls-cert" "/run/api-tls/tls.crt" "api-tls-key" "/run/api-tls/tls.key") }}
{{- if $api.clientCaSecretName }}
{{- $_ := set $flags "api-client-ca" "/run/api-client-ca/ca.crt" }}
{{- end }}
{{- end }}
{{- range $key, $value := .Values.settings }}
{{- $name := replace "_" "-" $key }}
{{- if or (hasKey $flags $name) (has $name (list "state-dir" "socket")) }}
{{- fail (printf "settings.%s is set by the chart, or twice; see values.yaml" $key) }}
{{- end }}
{{- $isBounds := and (hasSuffix "buckets" $name) (kindIs "slice" $value) }}
{{- $_ := set $flags $name ($isBounds | ternary (join "," $value) $value) }}
{{- end -}}
- agent
{{- range $name, $value := $flags }}
{{- range (kindIs "slice" $value | ternary $value (list $value)) }}
- {{ printf "--%s=%s" $name (kindIs "string" . | ternary . (toJson .)) | quote }}
{{- end }}
{{- end }}
{{- end }}
