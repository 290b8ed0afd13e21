{{- if .Values.serviceMonitor.enabled }}
{{- range $role := ternary (list "gateway" "vllm") (list "gpu") .Values.gateway.enabled }}
{{- $labels := include "tokenway.labels" (list $ $role) }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tokenway.name" $ }}-{{ $role }}
  labels: {{ merge (fromYaml $labels) $.Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- /* vLLM's own /metrics needs no key. */}}
      {{- if and (ne $role "vllm") (include "tokenway.hasKeys" $) }}
      authorization:
        credentials: {name: {{ include "tokenway.secret" $ }}, key: metrics-key}
      {{- end }}
{{- end }}
{{- end }}
