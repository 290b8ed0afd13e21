{{/* Takes values with those of one kind of replica. Gives vllm or sglang. */}}
{{- define "tokenway.engine" -}}
{{- $engine := (.gpu).engine | default "vllm" }}
{{- if not (has $engine (list "vllm" "sglang")) }}
{{- fail (printf "gpu.engine is vllm or sglang, not %v." $engine) }}
{{- end }}
{{- $engine }}
{{- end }}

{{/* The flags that an entry of models gives SGLang replicas, as a YAML list. */}}
{{- define "tokenway.sglangFlags" -}}
{{- range $field, $_ := pick . "tokenizer_revision" "runner" "convert" "vllmArgs" }}
{{- fail (printf "%s runs on SGLang, which does not take %s." $.model $field) }}
{{- end }}
{{- range include "tokenway.replicaFlags" . | fromYamlArray }}
- {{ regexReplaceAll "^--tokenizer=" . "--tokenizer-path=" | replace "--lora-modules" "--lora-paths" | quote }}
{{- end }}
{{- end }}

{{/* Takes values. */}}
{{- define "tokenway.sglangArgs" -}}
- {{ required "Set model, as in --set model=Qwen/Qwen3-8B, or list models." .model | print "--model-path=" | quote }}
{{- range $flag, $value := dict "served-model-name" .servedModelName "revision" .revision "context-length" .maxModelLen }}
{{- with $value }}
- {{ printf "--%s=%s" $flag (include "tokenway.text" .) | quote }}
{{- end }}
{{- end }}
{{- if .trustRemoteCode }}
- --trust-remote-code
{{- end }}
- --host=0.0.0.0
- --port=8000
- --api-key=$(SGLANG_ADMIN_API_KEY)
- --incremental-streaming-output
- --enable-metrics
{{- /* It ends itself when its scheduler hangs. */}}
- --watchdog-timeout={{ int (.timing.hang | default 300) }}
{{- /* Its sizes by vLLM's names, which it takes too. Ranks of attention lie within the tensor's. */}}
{{- $names := dict "tp" "tensor" "pp" "pipeline" "dp" "data" }}
{{- if has "--enable-dp-attention" (.sglangArgs | default list) }}
{{- $_ := set $names "dp" "attention" }}
{{- end }}
{{- $words := list }}
{{- range .sglangArgs }}
{{- $word := regexReplaceAll "^--data-parallel-size" (include "tokenway.text" .) "--dp" }}
{{- range $short, $long := $names }}
{{- $word = regexReplaceAll (printf "^--%s(-size)?(=|$)" $short) $word (printf "--%s-parallel-size${2}" $long) }}
{{- end }}
{{- $words = append $words $word }}
{{- end }}
{{- include "tokenway.tensorParallelArg" (list (dict "model" .model "gpu" .gpu "vllmArgs" $words) "vllm") }}
{{- include "tokenway.words" .sglangArgs }}
{{- end }}
