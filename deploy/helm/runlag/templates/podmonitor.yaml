{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "runlag.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "runlag.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      {{- if .Values.tls.secretName }}
      scheme: https
      tlsConfig: {{ toJson .Values.podMonitor.tlsConfig }}
      {{- end }}
      relabelings:
        # By node, so that a restart of the agent makes no new series.
        - { sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node }
        - { sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
        # These would name the agent's own pod, and displace runlag_cgroup_info's.
        - { action: labeldrop, regex: namespace|pod|container }
      metricRelabelings: {{ toJson .Values.podMonitor.metricRelabelings }}
{{- end }}
