{{- /* On unless it is turned off: an upgrade with --reuse-values has none of these values. */}}
{{- $own := .Values.networkPolicy | default dict }}
{{- $gateways := include "tokenway.labels" (list . "gateway") | fromYaml }}
{{- $callers := prepend ($own.peers | default list) (dict "podSelector" (dict "matchLabels" $gateways)) }}
{{- if .Values.serviceMonitor.enabled }}
{{- with include "tokenway.prometheusNamespace" . }}
{{- $namespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" .) }}
{{- $pods := dict "matchLabels" (dict "app.kubernetes.io/name" "prometheus") }}
{{- $callers = append $callers (dict "namespaceSelector" $namespace "podSelector" $pods) }}
{{- end }}
{{- end }}
{{- range include "tokenway.workloads" . | fromYamlArray }}
{{- if and (eq .role "vllm") (ne (toString $own.enabled) "false") }}
{{- $labels := include "tokenway.labels" (list $ .component) }}
{{- $engines := $own.enginePeers | default list }}
{{- $args := ternary "sglangArgs" "vllmArgs" (hasPrefix "sglang" .component) }}
{{- if include "tokenway.spansPods" (get (.values | default $.Values) $args | default list) }}
{{- $engines = prepend $engines (dict "podSelector" (dict "matchLabels" (fromYaml $labels))) }}
{{- end }}
---
# vLLM's key leaves routes that generate unguarded. A pod's own node is always let in, for probes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenway.nameOf" (list $ .component) }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $callers }}
      ports:
        - {port: 8000}
    {{- with $engines }}
    # Engines choose their ports as they start.
    - from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
