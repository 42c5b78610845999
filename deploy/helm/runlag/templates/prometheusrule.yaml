{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "runlag.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $groups := (.Files.Get "files/rules.yaml" | fromYaml).groups }}
  {{- with .Values.prometheusRule.pageUrl }}
  {{- $rule := dict "record" "runlag:page:url" "expr" "vector(1)" "labels" (dict "template" .) }}
  {{- $groups = prepend $groups (dict "name" "runlag.link" "rules" (list $rule)) }}
  {{- end }}
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
