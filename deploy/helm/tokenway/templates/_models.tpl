{{/* The entries of models as a YAML list, checked, and with underscores in their settings' names. */}}
{{- define "tokenway.models" -}}
{{- $single := pick .Values "model" "servedModelName" "revision" "maxModelLen" "trustRemoteCode" }}
{{- range $field, $value := $single }}
{{- if and $value $.Values.models }}
{{- fail (printf "%s is for one model. With models, put it in an entry, as %s." $field (snakecase $field)) }}
{{- end }}
{{- end }}
{{- $taken := dict }}
{{- range $index, $given := .Values.models }}
{{- $where := printf "models[%d]" $index }}
{{- if not (and (kindIs "map" $given) $given.model) }}
{{- fail (print $where " needs a model, as in `- model: Qwen/Qwen3-8B`.") }}
{{- end }}
{{- $entry := dict }}
{{- range $field, $value := $given }}
{{- if and (regexMatch "[A-Z]" $field) (not (has $field (list "vllmArgs" "upstreamKeyName"))) }}
{{- fail (printf "%s takes the names of tokenway's configuration file: write %s, not %s." $where (snakecase $field) $field) }}
{{- end }}
{{- $_ := set $entry (replace "-" "_" $field) $value }}
{{- end }}
{{- if $entry.engine }}
{{- fail (print $where ": leave out engine. A model runs on vLLM replicas, or on its upstream.") }}
{{- end }}
{{- if $entry.upstream_api_key }}
{{- fail (print $where ": a key must not go into a ConfigMap. Use upstreamKeyName and secret.upstreamKeys.") }}
{{- end }}
{{- if $entry.upstream }}
{{- $sizes := include "tokenway.parallelFields" $entry | fromJson }}
{{- range $field, $_ := merge (pick $entry "gpu" "vllmArgs" "lora_modules") $sizes }}
{{- fail (printf "%s has an upstream, so it has no replicas here to take %s." $where $field) }}
{{- end }}
{{- else }}
{{- if $entry.upstreamKeyName }}
{{- fail (print $where " has an upstreamKeyName, but no upstream.") }}
{{- end }}
{{- $words := $entry.name | default (base $entry.model) | toString | lower }}
{{- $component := regexReplaceAll "[^a-z0-9]+" (print "vllm-" $words) "-" | trunc 63 | trimSuffix "-" }}
{{- if hasKey $taken $component }}
{{- fail (printf "%s and %s would both have pods called %s. Give one of them a name." (get $taken $component) $where $component) }}
{{- end }}
{{- $_ := set $taken $component $where }}
{{- $_ := set $entry "component" $component }}
{{- end }}
- {{ toJson $entry }}
{{- end }}
{{- end }}

{{/* An entry's fields such as data_parallel_size, as JSON. They are for its replicas alone. */}}
{{- define "tokenway.parallelFields" -}}
{{- $found := dict }}
{{- range $field, $value := . }}
{{- if contains "_parallel_size" $field }}
{{- $_ := set $found $field $value }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* The flags that an entry of models gives its replicas, as a YAML list. */}}
{{- define "tokenway.replicaFlags" -}}
{{- $sizes := include "tokenway.parallelFields" . | fromJson }}
{{- range $field, $value := merge (pick . "tokenizer" "tokenizer_revision" "runner" "convert") $sizes }}
- {{ printf "--%s=%s" (replace "_" "-" $field) (include "tokenway.text" $value) | quote }}
{{- end }}
{{- with .lora_modules }}
- --enable-lora
- --lora-modules
{{- if kindIs "map" . }}
{{- range $name, $path := . }}
- {{ print $name "=" $path | quote }}
{{- end }}
{{- else if kindIs "slice" . }}
{{- include "tokenway.words" . }}
{{- else }}
{{- include "tokenway.words" (splitList "," .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* A YAML list of the Deployments. Each has a role, a component, and any values of its own. */}}
{{- define "tokenway.workloads" -}}
{{- $front := include "tokenway.front" . -}}
- {role: {{ $front }}, component: {{ $front }}}
{{- if and .Values.gateway.enabled (not .Values.models) }}
- {role: vllm, component: vllm}
{{- end }}
{{- range include "tokenway.models" . | fromYamlArray }}
{{- if .component }}
{{- $flags := include "tokenway.replicaFlags" . | fromYamlArray }}
- role: vllm
  component: {{ .component }}
  {{- /* The served name stays with the gateways, so that a new one restarts no replica. */}}
  values:
    models: []
    model: {{ toJson .model }}
    revision: {{ include "tokenway.text" (.revision | default "") | quote }}
    maxModelLen: {{ toJson .max_model_len }}
    trustRemoteCode: {{ toJson .trust_remote_code }}
    vllmArgs: {{ concat $flags ($.Values.vllmArgs | default list) (.vllmArgs | default list) | toJson }}
    gpu: {{ mergeOverwrite (deepCopy $.Values.gpu) (.gpu | default dict) | toJson }}
{{- end }}
{{- end }}
{{- end }}
