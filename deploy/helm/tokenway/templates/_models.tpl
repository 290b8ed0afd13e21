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
{{- if and (regexMatch "[A-Z]" $field) (not (has $field (list "vllmArgs" "sglangArgs" "upstreamKeyName"))) }}
{{- fail (printf "%s takes the names of tokenway's configuration file: write %s, not %s." $where (snakecase $field) $field) }}
{{- end }}
{{- $_ := set $entry (replace "-" "_" $field) $value }}
{{- end }}
{{- if $entry.engine }}
{{- fail (print $where ": leave out engine. A model runs on replicas of its gpu.engine, or on its upstream.") }}
{{- end }}
{{- if $entry.upstream_api_key }}
{{- fail (print $where ": a key must not go into a ConfigMap. Use upstreamKeyName and secret.upstreamKeys.") }}
{{- end }}
{{- if $entry.upstream }}
{{- $sizes := include "tokenway.parallelFields" $entry | fromJson }}
{{- range $field, $_ := merge (pick $entry "gpu" "vllmArgs" "sglangArgs" "lora_modules") $sizes }}
{{- fail (printf "%s has an upstream, so it has no replicas here to take %s." $where $field) }}
{{- end }}
{{- else }}
{{- if $entry.upstreamKeyName }}
{{- fail (print $where " has an upstreamKeyName, but no upstream.") }}
{{- end }}
{{- $words := $entry.name | default (base $entry.model) | toString | lower }}
{{- $engine := include "tokenway.engine" (ternary $entry $.Values (not (empty ($entry.gpu).engine))) }}
{{- if and $entry.sglangArgs (ne $engine "sglang") }}
{{- fail (print $where " has sglangArgs, but runs on vLLM. Add `gpu: {engine: sglang}`.") }}
{{- end }}
{{- $component := regexReplaceAll "[^a-z0-9]+" (print $engine "-" $words) "-" | trunc 63 | trimSuffix "-" }}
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
{{- if not .Values.models }}
{{- $engine := include "tokenway.engine" .Values }}
{{- $other := ternary "sglangArgs" "vllmArgs" (eq $engine "vllm") }}
{{- if get .Values $other }}
{{- fail (printf "gpu.engine is %s, so nothing takes %s." $engine $other) }}
{{- end }}
{{- if .Values.gateway.enabled }}
- {role: vllm, component: {{ $engine }}}
{{- else if eq $engine "sglang" }}
{{- fail "SGLang runs behind gateways. Set gateway.enabled=true." }}
{{- end }}
{{- end }}
{{- range include "tokenway.models" . | fromYamlArray }}
{{- if .component }}
{{- $isSglang := hasPrefix "sglang" .component }}
{{- $flags := include (ternary "tokenway.sglangFlags" "tokenway.replicaFlags" $isSglang) . | fromYamlArray }}
{{- $args := ternary "sglangArgs" "vllmArgs" $isSglang }}
- role: vllm
  component: {{ .component }}
  {{- /* The served name stays with the gateways, so that a new one restarts no replica. */}}
  values:
    models: []
    model: {{ toJson .model }}
    revision: {{ include "tokenway.text" (.revision | default "") | quote }}
    maxModelLen: {{ toJson .max_model_len }}
    trustRemoteCode: {{ toJson .trust_remote_code }}
    {{ $args }}: {{ concat $flags (get $.Values $args | default list) (get . $args | default list) | toJson }}
    gpu: {{ mergeOverwrite (deepCopy $.Values.gpu) (.gpu | default dict) | toJson }}
{{- end }}
{{- end }}
{{- end }}
