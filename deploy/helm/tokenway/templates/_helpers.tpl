{{/* Short enough for a Service's 63 characters with a role after it. */}}
{{- define "tokenway.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-tokenway") (contains "tokenway" .Release.Name) -}}
{{ $name | trunc 55 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list $ component). A name that is too long ends in a hash, so that it stays unique. */}}
{{- define "tokenway.nameOf" -}}
{{- $name := print (include "tokenway.name" (first .)) "-" (last .) -}}
{{ ternary $name (print (trunc 54 $name) "-" (sha256sum $name | trunc 8)) (le (len $name) 63) }}
{{- end }}

{{- define "tokenway.hasGateways" -}}
{{ if or .Values.gateway.enabled .Values.models }}true{{ end }}
{{- end }}

{{/* A pod's role is gpu (tokenway with vLLM inside), gateway, or vllm (a replica, also of SGLang). This one takes requests. */}}
{{- define "tokenway.front" -}}
{{ if include "tokenway.hasGateways" . }}gateway{{ else }}gpu{{ end }}
{{- end }}

{{/* Takes (list $ ... component). A component is a role, sglang, valkey, or ENGINE-NAME for a model. */}}
{{- define "tokenway.labels" -}}
app.kubernetes.io/name: tokenway
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tokenway.secret" -}}
{{ .Values.secret.existing | default (include "tokenway.name" .) }}
{{- end }}

{{- define "tokenway.hasApiKeys" -}}
{{- $secret := .Values.secret -}}
{{ if or $secret.apiKeys (and $secret.existing (ne $secret.existingHasApiKeys false)) }}true{{ end }}
{{- end }}

{{- define "tokenway.hasConfig" -}}
{{ if or .Values.models .Values.keys }}true{{ end }}
{{- end }}

{{/* Where the Prometheus that may reach the replicas runs. An upgrade with --reuse-values has none. */}}
{{- define "tokenway.prometheusNamespace" -}}
{{ dig "prometheusNamespace" "monitoring" (.Values.networkPolicy | default dict) | default "" }}
{{- end }}

{{/* Helm would write a large number as 1.048576e+06. */}}
{{- define "tokenway.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{/* List items as strings. */}}
{{- define "tokenway.words" -}}
{{- range . }}
- {{ include "tokenway.text" . | quote }}
{{- end }}
{{- end }}
