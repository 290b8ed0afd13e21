{{/*
Takes a list of vLLM's arguments, and gives those that bear on parallelism by their short names, as
JSON. As in vLLM, a flag may have underscores or be cut short, and its last value holds.
*/}}
{{- define "tokenway.parallelFlags" -}}
{{- /* In this order, so that a flag comes before any longer one that starts with it. */}}
{{- $flags := list
  (list "-tp" "--tensor-parallel-size")
  (list "-pp" "--pipeline-parallel-size")
  (list "-pcp" "--prefill-context-parallel-size")
  (list "-dp" "--data-parallel-size")
  (list "-dpl" "--data-parallel-size-local")
  (list "-dpn" "--data-parallel-rank")
  (list "-dpe" "--data-parallel-external-lb")
  (list "-dpa" "--data-parallel-address")
  (list "-dpb" "--data-parallel-backend")
  (list "-n" "--nnodes")
  (list "executor" "--distributed-executor-backend")
  (list "kv" "--kv-transfer-config") }}
{{- $words := list }}
{{- range . }}
{{- $word := regexReplaceAll "^-n(\\d+)$" (include "tokenway.text" .) "-n=${1}" }}
{{- $words = concat $words (regexSplit "=" $word (ternary 2 1 (hasPrefix "-" $word))) }}
{{- end }}
{{- $found := dict }}
{{- range $index, $word := $words }}
{{- $written := splitList "." $word | first | replace "_" "-" }}
{{- range $flags }}
{{- if and (regexMatch "^--?[a-z]" $written) (or (hasPrefix $written (first .)) (hasPrefix $written (last .))) }}
{{- $_ := set $found (trimPrefix "-" (first .)) (index (append $words "") (add1 $index)) }}
{{- break }}
{{- end }}
{{- end }}
{{- if eq $written "--no-data-parallel-external-lb" }}
{{- $_ := unset $found "dpe" }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* Takes such a list. Whether the engine talks to others outside its pod. */}}
{{- define "tokenway.spansPods" -}}
{{- $given := include "tokenway.parallelFlags" . | fromJson -}}
{{ if or (gt (int $given.n) 1) (pick $given "dpn" "dpe" "dpa" "kv") (has "ray" (values $given)) }}true{{ end }}
{{- end }}

{{/*
Takes (list values role). Gives the flag that spreads the model over the pod's GPUs, unless the
arguments have their own. vLLM needs tensor x pipeline x prefill context x data-parallel GPUs.
*/}}
{{- define "tokenway.tensorParallelArg" -}}
{{- $values := first . }}
{{- $words := $values.vllmArgs | default list }}
{{- $hasFile := has "--config" $words }}
{{- if eq (last .) "gpu" }}
{{- /* tokenway takes vLLM's flags among its own. */}}
{{- $words = concat ($values.args | default list) $words }}
{{- end }}
{{- $given := include "tokenway.parallelFlags" $words | fromJson }}
{{- $sizes := merge (pick $given "tp" "pp" "pcp" "dp" "dpl" "n") (dict "pp" "1" "pcp" "1" "dp" "1" "n" "1") }}
{{- $isKnown := and (not $hasFile) (regexMatch "^\\d+$" (values $sizes | join "")) }}
{{- $nodes := max 1 $sizes.n }}
{{- $ranks := $sizes.dp }}
{{- if eq $nodes 1 }}
{{- $ranks = ternary 1 ($sizes.dpl | default $sizes.dp) (not (empty (pick $given "dpn" "dpe"))) }}
{{- end }}
{{- $others := max 1 (mul $sizes.pp $sizes.pcp $ranks) }}
{{- $count := int $values.gpu.count }}
{{- $gpus := mul $count $nodes }}
{{- if hasKey $given "tp" }}
{{- /* Ray has GPUs outside the pod, and a count of 0 leaves them to something else. */}}
{{- if and $isKnown $count (not (has "ray" (values $given))) (gt (mul $given.tp $others) $gpus) }}
{{- fail (printf "The parallel sizes of %s need %d GPUs, and gpu.count gives %d. Raise gpu.count." $values.model (mul $given.tp $others) $gpus) }}
{{- end }}
{{- else if and (not $isKnown) (gt $count 1) }}
{{- fail (printf "The chart cannot read the parallel sizes of %s from a file or a variable. Add --tensor-parallel-size to vllmArgs or sglangArgs." $values.model) }}
{{- else if mod $gpus $others }}
{{- fail (printf "The data-, pipeline- and context-parallel sizes of %s need a multiple of %d GPUs, and gpu.count gives %d. Change gpu.count, or add --tensor-parallel-size to vllmArgs or sglangArgs." $values.model $others $gpus) }}
{{- else }}
- --tensor-parallel-size={{ div $gpus $others }}
{{- end }}
{{- end }}
