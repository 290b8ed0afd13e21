{{/* The address of the Valkey under valkey, if there is one. */}}
{{- define "tokenway.valkey" -}}
{{- $valkey := .Values.valkey | default dict }}
{{- if $valkey.enabled -}}
valkey://{{ include "tokenway.nameOf" (list . "valkey") }}.{{ .Release.Namespace }}.svc:6379/0
{{- else }}
{{- $valkey.url | default "" }}
{{- end }}
{{- end }}

{{/* The store that args or env names in the chart's place. One from a Secret is taken for a Valkey. */}}
{{- define "tokenway.ownStore" -}}
{{- $found := "" }}
{{- range .Values.env }}
{{- if eq .name "TOKENWAY_STORE" }}
{{- $found = ternary "valkey://" (.value | default "") (hasKey . "valueFrom") }}
{{- end }}
{{- end }}
{{- range regexFindAll "(^| )--store[= ]\\S+" (join " " .Values.args) -1 }}
{{- $found = regexReplaceAll "^ ?--store." . "" }}
{{- end }}
{{- $found }}
{{- end }}

{{- define "tokenway.hasSharedStore" -}}
{{- $address := include "tokenway.ownStore" . | default (include "tokenway.valkey" .) -}}
{{ if regexMatch "^((valkey|redis)s?://|\\$\\()" $address }}true{{ end }}
{{- end }}

{{/* The values under state, as YAML. An upgrade with --reuse-values has none. */}}
{{- define "tokenway.state" -}}
{{- $state := .Values.state | default (dict "storage" "50Gi") }}
{{- if not (include "tokenway.hasSharedStore" .) }}
{{- if and $state.existingClaim (not $state.storage) }}
{{- fail "Set state.storage to the size of state.existingClaim, since the store's limits follow it." }}
{{- end }}
claim: {{ ternary ($state.existingClaim | default (include "tokenway.nameOf" (list . "state"))) "" (not (empty $state.storage)) | quote }}
{{ toYaml $state }}
{{- end }}
{{- end }}

{{/* Takes (list $ role). The number of pods, which is the least if they are autoscaled. */}}
{{- define "tokenway.replicas" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $group := ternary "gateway" "gpu" (eq $role "gateway") }}
{{- $own := get $root.Values $group }}
{{- $isShared := not (empty (include "tokenway.hasSharedStore" $root)) }}
{{- $count := $own.replicas }}
{{- if kindIs "invalid" $count }}
{{- $count = ternary 2 1 (and $isShared (eq $role "gateway")) }}
{{- end }}
{{- if and (ne $role "vllm") (not $isShared) }}
{{- $why := "needs a shared store, or each pod would have only a part of the sessions, stored responses and usage. Set valkey.enabled=true or valkey.url, or else" }}
{{- if gt (int $count) 1 }}
{{- fail (printf "%s.replicas=%d %s %s.replicas=1." $group (int $count) $why $group) }}
{{- end }}
{{- if $own.autoscaling.enabled }}
{{- fail (printf "%s.autoscaling %s %s.autoscaling.enabled=false." $group $why $group) }}
{{- end }}
{{- if and (eq $role "gpu") (regexMatch "[1-9]" (toString ($own.rollingUpdate).maxSurge)) }}
{{- fail (printf "A second pod during a rollout %s gpu.rollingUpdate.maxSurge=0." $why) }}
{{- end }}
{{- end }}
{{- int $count }}
{{- end }}

{{/* Takes (list name value): a size in bytes. Kubernetes writes 2Gi and 2G where tokenway has 2G and 2g. */}}
{{- define "tokenway.bytes" -}}
{{- $name := first . }}
{{- $text := include "tokenway.text" (last .) }}
{{- $number := regexFind "^\\d+(\\.\\d+)?([eE]\\+?\\d+)?" $text }}
{{- $unit := trimPrefix $number $text }}
{{- $isQuantity := hasSuffix ".storage" $name }}
{{- if not (and $number (regexMatch (ternary "^([kMGT]|[KMGT]i)?$" "^[kmgtKMGT]?$" $isQuantity) $unit)) }}
{{- fail (printf "%s is a size such as %s, not %q." $name (ternary "50Gi" "32G" $isQuantity) $text) }}
{{- end }}
{{- $base := ternary 1024 1000 (ternary (hasSuffix "i" $unit) (eq $unit (upper $unit)) $isQuantity) }}
{{- $bytes := float64 $number }}
{{- range until (get (dict "" 0 "k" 1 "m" 2 "g" 3 "t" 4) (trunc 1 $unit | lower)) }}
{{- $bytes = mulf $bytes $base }}
{{- end }}
{{- int64 $bytes }}
{{- end }}

{{/*
The limits that fit the store's volume, by their variables, as YAML. tokenway then refuses what is
new before the disk is full, which would stop every key's writes.
*/}}
{{- define "tokenway.storeLimits" -}}
{{- $state := include "tokenway.state" . | fromYaml }}
{{- $valkey := .Values.valkey | default dict }}
{{- $isRecording := ne (include "tokenway.recordMode" .) "off" }}
{{- $name := "" }}
{{- $responses := 0 }}
{{- $sessions := 0 }}
{{- $most := 0 }}
{{- if include "tokenway.ownStore" . }}
{{- else if $state.storage }}
{{- /* A fifth stays free for usage, indexes and the write-ahead log. 50Gi gives tokenway's defaults. */}}
{{- $name = "state.storage" }}
{{- $size := include "tokenway.bytes" (list $name $state.storage) }}
{{- $responses = div (mul $size 16) 100 }}
{{- $sessions = mul $responses 4 }}
{{- $most = $sessions }}
{{- else if and $valkey.enabled $valkey.storage }}
{{- /* The append-only file needs three times its data. Memory holds all, so 4Gi is the last to count. */}}
{{- $name = "valkey.storage" }}
{{- $size := include "tokenway.bytes" (list $name $valkey.storage) }}
{{- $responses = min (div $size (ternary 16 4 $isRecording)) 268435456 }}
{{- $sessions = min (div $size 4) 1073741824 }}
{{- $most = div $size 3 }}
{{- end }}
{{- if $name }}
TOKENWAY_STORED_RESPONSES_BYTES: {{ quote $responses }}
{{- if and $isRecording .Values.record.bytes }}
{{- if gt (include "tokenway.bytes" (list "record.bytes" .Values.record.bytes) | int64) $most }}
{{- fail (printf "record.bytes does not fit in %s, which has room for %d. Raise %s, or leave out record.bytes." $name $most $name) }}
{{- end }}
{{- else if $isRecording }}
TOKENWAY_RECORD_BYTES: {{ quote $sessions }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tokenway.recordMode" -}}
{{- $record := .Values.record | default dict }}
{{- if not (kindIs "map" $record) }}
{{- fail "Set record.mode, as in --set record.mode=sessions." }}
{{- end }}
{{- /* YAML reads a bare off as false. */}}
{{- $mode := $record.mode | default "off" | toString }}
{{- if not (has $mode (list "off" "sessions" "all")) }}
{{- fail "record.mode is off, sessions or all." }}
{{- end }}
{{- $mode }}
{{- end }}

{{- define "tokenway.recordArgs" -}}
{{- $mode := include "tokenway.recordMode" . }}
{{- if ne $mode "off" }}
- --record={{ $mode }}
{{- range $name := list "bytes" "ttl" }}
{{- with get $.Values.record $name }}
- {{ printf "--record-%s=%s" $name (include "tokenway.text" .) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ component values): a claim that outlasts the release. */}}
{{- define "tokenway.claim" -}}
{{- $own := last . -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "tokenway.nameOf" (initial .) }}
  labels: {{- include "tokenway.labels" (initial .) | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # It is the only record of sessions, responses and usage.
spec:
  accessModes: [ReadWriteOnce]
  {{- with $own.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ include "tokenway.text" $own.storage }}}
{{- end }}

{{/* Takes (list $ component). Marks the one pod that may write a store's files. */}}
{{- define "tokenway.writerLabel" -}}
tokenway/writes: {{ include "tokenway.nameOf" . }}
{{- end }}

{{/*
Takes (list $ component values), and gives the values with an affinity that keeps a second writer
off every node. Recreate holds only for a rollout: a deleted pod is replaced while it still runs,
and ReadWriteOnce stops neither a pod on the same node nor one on NFS.
*/}}
{{- define "tokenway.asOnlyWriter" -}}
{{- $own := deepCopy (last .) }}
{{- $selector := dict "matchLabels" (include "tokenway.writerLabel" (initial .) | fromYaml) }}
{{- $field := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := get (($own.affinity).podAntiAffinity | default dict) $field | default list }}
{{- $terms = append $terms (dict "labelSelector" $selector "topologyKey" "kubernetes.io/os") }}
{{- mergeOverwrite $own (dict "affinity" (dict "podAntiAffinity" (dict $field $terms))) | toJson }}
{{- end }}
