{{- if .Values.serviceMonitor.enabled }}
{{- $key := include "tokenway.metricsKey" . }}
{{- range include "tokenway.workloads" . | fromYamlArray }}
{{- $labels := include "tokenway.labels" (list $ .component) }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tokenway.nameOf" (list $ .component) }}
  labels: {{ merge (fromYaml $labels) $.Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- /* vLLM's own /metrics needs no key. */}}
      {{- if and (ne .role "vllm") $key }}
      authorization:
        credentials: {name: {{ include "tokenway.secret" $ }}, key: {{ $key }}}
      {{- end }}
{{- end }}
{{- end }}
