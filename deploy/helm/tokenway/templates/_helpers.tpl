{{/* Short enough for a Service's 63 characters with a role after it. */}}
{{- define "tokenway.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-tokenway") (contains "tokenway" .Release.Name) -}}
{{ $name | trunc 55 | trimSuffix "-" }}
{{- end }}

{{/* A pod's role is gpu (tokenway with vLLM inside), gateway, or vllm. This one takes requests. */}}
{{- define "tokenway.front" -}}
{{ ternary "gateway" "gpu" .Values.gateway.enabled }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "tokenway.labels" -}}
app.kubernetes.io/name: tokenway
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tokenway.secret" -}}
{{ .Values.secret.existing | default (include "tokenway.name" .) }}
{{- end }}

{{- define "tokenway.hasKeys" -}}
{{ if or .Values.secret.existing .Values.secret.apiKeys }}true{{ end }}
{{- end }}

{{/* List items as strings. Helm would write a large number as 1.048576e+06. */}}
{{- define "tokenway.words" -}}
{{- range . }}
- {{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}
{{- end }}
