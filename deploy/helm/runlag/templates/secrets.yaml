{{- /* What the cluster has is kept, so that an upgrade locks nobody out. */}}
{{- $secrets := include "runlag.secrets" . | fromJson }}
{{- if and (.Values.api).enabled (not .Values.api.tokenSecretName) }}
{{- $name := get $secrets "api-token" }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- set (include "runlag.metadata" . | fromYaml) "name" $name | toYaml | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) $kept | quote }}
{{- end }}
{{- if and (.Values.api).enabled (not .Values.api.tlsSecretName) }}
{{- $name := get $secrets "api-tls" }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $names := prepend .Values.api.dnsNames "localhost" }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- set (include "runlag.metadata" . | fromYaml) "name" $name | toYaml | nindent 2 }}
  annotations:
    dns-names: {{ join "," $names | quote }}
{{- if eq (dig "metadata" "annotations" "dns-names" "" $kept) (join "," $names) }}
data: {{ toJson $kept.data }}
{{- else }}
{{- /* The authority's key is kept nowhere, so trusting it trusts this one certificate. */}}
{{- $authority := genCA (print $name "-ca") 3650 }}
{{- $certificate := genSignedCert "localhost" (list "127.0.0.1" "::1") $names 3650 $authority }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
{{- end }}
{{- end }}
