{{- $config := dict }}
{{- with include "tokenway.keys" . | fromYamlArray }}
{{- $_ := set $config "keys" . }}
{{- end }}
{{- range include "tokenway.models" . | fromYamlArray }}
{{- $entry := omit . "name" "component" "gpu" "vllmArgs" "sglangArgs" "upstreamKeyName" "lora_modules" }}
{{- range include "tokenway.parallelFields" . | fromJson | keys }}
{{- $_ := unset $entry . }}
{{- end }}
{{- if .component }}
{{- $service := include "tokenway.nameOf" (list $ .component) }}
{{- $_ := set $entry "upstream" (list (printf "http://%s.%s.svc:8000" $service $.Release.Namespace)) }}
{{- $_ := set $entry "upstream_api_key_file" "/config/upstream-key" }}
{{- else if .upstreamKeyName }}
{{- $file := include "tokenway.keyFile" (list $ "upstream-key" "upstreamKeys" .upstreamKeyName) }}
{{- $_ := set $entry "upstream_api_key_file" $file }}
{{- end }}
{{- $_ := set $config "models" (append ($config.models | default list) $entry) }}
{{- end }}
{{- if $config -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenway.name" . }}
  labels: {{- include "tokenway.labels" (list . "config") | nindent 4 }}
data:
  {{- /* JSON is YAML too, and Helm's YAML would round large numbers. */}}
  config.yaml: | {{- toPrettyJson $config | nindent 4 }}
{{- end }}
