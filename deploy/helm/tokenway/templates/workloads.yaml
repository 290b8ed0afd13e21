{{- range include "tokenway.workloads" . | fromYamlArray }}
{{- $values := deepCopy $.Values }}
{{- range $field, $value := .values }}
{{- $_ := set $values $field $value }}
{{- end }}
{{- $root := dict "Values" $values "Release" $.Release "Chart" $.Chart "Files" $.Files }}
{{- $own := ternary $values.gateway $values.gpu (eq .role "gateway") }}
{{- $name := include "tokenway.nameOf" (list $ .component) }}
{{- $labels := include "tokenway.labels" (list $ .component) }}
{{- $replicas := include "tokenway.replicas" (list $root .role) }}
{{- $ownsStore := and (ne .role "vllm") (not (include "tokenway.hasSharedStore" $)) }}
{{- $secret := pick $values.secret "existing" "apiKeys" "hfToken" "upstreamKey" }}
{{- if eq .role "vllm" }}
{{- $secret = omit $secret "apiKeys" }}
{{- else }}
{{- if include "tokenway.valkey" $ }}
{{- $_ := set $secret "valkeyPassword" $values.secret.valkeyPassword }}
{{- end }}
{{- if include "tokenway.hasConfig" $ }}
{{- $secret = omit $secret "apiKeys" }}
{{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $replicas }}
  {{- end }}
  # Gateways too are ready only once a model has loaded.
  progressDeadlineSeconds: {{ add $.Values.timing.startup 600 }}
  strategy:
    {{- if $ownsStore }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {{ toJson $own.rollingUpdate }}
    {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
        {{- if $ownsStore }}
        {{ include "tokenway.writerLabel" (list $ "state") }}
        {{- end }}
      annotations:
        # Variables are read at start-up, so a change must roll the pods that use them.
        checksum/secret: {{ toJson $secret | sha256sum | quote }}
    spec: {{- include "tokenway.pod" (list $root .role .component) | nindent 6 }}
{{- if $.Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $replicas }}
  {{- $scaling := omit $own.autoscaling "enabled" | toYaml }}
  {{- if hasPrefix "sglang" .component }}
  {{- $scaling = replace "vllm:num_requests_running" "sglang:num_running_reqs" $scaling }}
  {{- end }}
  {{- $scaling | nindent 2 }}
{{- end }}
{{- end }}
