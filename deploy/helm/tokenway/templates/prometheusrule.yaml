{{- $own := .Values.prometheusRule | default dict }}
{{- if $own.enabled }}
{{- $labels := include "tokenway.labels" (list . "alerts") }}
{{- /* The operator adds both labels. Without them, each release would alert for all the others. */}}
{{- $series := printf "${1}{namespace=%q, service=%q}" .Release.Namespace (include "tokenway.name" .) }}
{{- $rules := .Files.Get "files/prometheus-rules.yaml" -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tokenway.name" . }}
  labels: {{ merge (fromYaml $labels) ($own.labels | default dict) | toJson }}
spec: {{ regexReplaceAll "(tokenway_\\w+)" $rules $series | fromYaml | toJson }}
{{- end }}
