{{/* Takes (list $ values), with the values of one kind of pod. */}}
{{- define "tokenway.userAndPlace" -}}
{{- $own := last . -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 2000
  runAsGroup: 0
  fsGroup: 2000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field := list "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
{{- with get $own $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tokenway.recordArgs" -}}
{{- $record := .Values.record | default dict }}
{{- if not (kindIs "map" $record) }}
{{- fail "Set record.mode, as in --set record.mode=sessions." }}
{{- end }}
{{- /* YAML reads a bare off as false. */}}
{{- $mode := $record.mode | default "off" | toString }}
{{- if not (has $mode (list "off" "sessions" "all")) }}
{{- fail "record.mode is off, sessions or all." }}
{{- end }}
{{- if ne $mode "off" }}
{{- if not (include "tokenway.store" .) }}
{{- fail "Recording needs valkey.enabled or valkey.url. Otherwise each pod has a part of a session, until it ends." }}
{{- end }}
- --record={{ $mode }}
{{- range $name := list "bytes" "ttl" }}
{{- with get $record $name }}
- {{ printf "--record-%s=%s" $name (include "tokenway.text" .) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The next two take (list $ role component). */}}

{{- define "tokenway.args" -}}
{{- $values := (first .).Values }}
{{- $role := index . 1 }}
{{- if not $values.models }}
- {{ required "Set model, as in --set model=Qwen/Qwen3-8B, or list models." $values.model | quote }}
{{- end }}
{{- if and (ne $role "vllm") (include "tokenway.hasConfig" (first .)) }}
- --config=/config/config.yaml
{{- end }}
{{- with $values.servedModelName }}
- {{ print "--served-model-name=" . | quote }}
{{- end }}
{{- with $values.revision }}
- {{ print "--revision=" . | quote }}
{{- end }}
{{- with $values.maxModelLen }}
- --max-model-len={{ toJson . | trimAll "\"" }}
{{- end }}
{{- if $values.trustRemoteCode }}
- --trust-remote-code
{{- end }}
{{- if eq $role "vllm" }}
- --host=0.0.0.0
- --port=8000
- --enable-scale-out
- --enable-prompt-tokens-details
- --shutdown-timeout={{ int $values.timing.drain }}
{{- else }}
- --drain-timeout={{ int $values.timing.drain }}
{{- include "tokenway.recordArgs" (first .) }}
{{- include "tokenway.words" $values.args }}
{{- end }}
{{- if eq $role "gpu" }}
{{- /* Named, so that a missing GPU is an error and not a slow server on the CPU. */}}
- --engine=vllm
- "--"
{{- end }}
{{- if ne $role "gateway" }}
{{- if not (regexMatch "(^| )(--tensor[-_]parallel[-_]size|-tp)\\b" (join " " $values.vllmArgs)) }}
- --tensor-parallel-size={{ int $values.gpu.count }}
{{- end }}
{{- include "tokenway.words" $values.vllmArgs }}
{{- end }}
{{- end }}

{{- define "tokenway.pod" -}}
{{- $root := first . }}
{{- $role := index . 1 }}
{{- $values := $root.Values }}
{{- $isReplica := eq $role "vllm" }}
{{- $hasGpu := ne $role "gateway" }}
{{- $own := ternary $values.gpu $values.gateway $hasGpu }}
{{- $secret := include "tokenway.secret" $root }}
{{- $hasKeys := and (not $isReplica) (include "tokenway.hasApiKeys" $root) }}
{{- $hasConfig := and (not $isReplica) (include "tokenway.hasConfig" $root) }}
{{- $store := and (not $isReplica) (include "tokenway.store" $root) }}
{{- $preStop := ternary $values.timing.replicaPreStop $values.timing.preStop $isReplica }}
{{- $live := ternary "/health" "/live" $isReplica -}}
# A Service named tokenway or vllm would set TOKENWAY_PORT or VLLM_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
# As process 1, a server that is still loading would ignore SIGTERM.
shareProcessNamespace: true
# The sleep counts against the grace period, and exiting takes a few seconds more.
terminationGracePeriodSeconds: {{ add $preStop $values.timing.drain 15 }}
{{ include "tokenway.userAndPlace" (list $root $own) }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "tokenway.labels" . | nindent 8 }}
containers:
  - name: {{ $role }}
    {{- if $isReplica }}
    image: {{ $values.image.vllm }}
    command: [vllm, serve]
    {{- else }}
    image: {{ $values.image.repository }}:{{ $values.image.tag | default $root.Chart.AppVersion }}-{{ $role }}
    {{- end }}
    args: {{- include "tokenway.args" . | trim | nindent 6 }}
    env:
      - {name: HOME, value: /cache}
      - {name: HF_HOME, value: /cache/huggingface}
      {{- if or $values.secret.existing $values.secret.hfToken }}
      - name: HF_TOKEN
        valueFrom:
          secretKeyRef: {name: {{ $secret }}, key: hf-token, optional: true}
      {{- end }}
      {{- if $hasKeys }}
      # An empty file stops the server, where an empty variable would leave it open.
      - {name: TOKENWAY_API_KEY_FILE, value: /keys/api-keys}
      {{- end }}
      {{- with $store }}
      - {name: TOKENWAY_STORE, value: {{ quote . }}}
      - name: TOKENWAY_STORE_PASSWORD
        valueFrom:
          secretKeyRef: {name: {{ $secret }}, key: valkey-password, optional: true}
      {{- end }}
      {{- /* With models these are in the file, since a variable would hold for every model. */}}
      {{- $hasOneUpstream := and (eq $role "gateway") (not $values.models) }}
      {{- if $hasOneUpstream }}
      - name: TOKENWAY_UPSTREAM
        value: http://{{ include "tokenway.name" $root }}-vllm.{{ $root.Release.Namespace }}.svc:8000
      {{- end }}
      {{- if or $isReplica $hasOneUpstream }}
      - name: {{ ternary "VLLM_API_KEY" "TOKENWAY_UPSTREAM_API_KEY" $isReplica }}
        valueFrom:
          secretKeyRef: {name: {{ $secret }}, key: upstream-key}
      {{- end }}
      {{- range $values.env }}
      - {{ toJson . }}
      {{- end }}
    ports:
      - {name: http, containerPort: 8000}
    startupProbe:
      httpGet: {path: {{ $live }}, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: {{ div (add $values.timing.startup 4) 5 }}
    readinessProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: 2
    livenessProbe:
      httpGet: {path: {{ $live }}, port: http}
      periodSeconds: 10
      timeoutSeconds: 10
      failureThreshold: 3
    {{- if $preStop }}
    lifecycle:
      preStop:
        sleep: {seconds: {{ int $preStop }}}
    {{- end }}
    {{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" $values.gpu.count)) dict $hasGpu }}
    resources: {{ merge $gpus ($own.resources | default dict) | toJson }}
    securityContext:
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: cache, mountPath: /cache}
      - {name: tmp, mountPath: /tmp}
      {{- if $hasGpu }}
      - {name: shm, mountPath: /dev/shm}
      {{- end }}
      {{- if $hasKeys }}
      - {name: keys, mountPath: /keys, readOnly: true}
      {{- end }}
      {{- if $hasConfig }}
      - {name: config, mountPath: /config, readOnly: true}
      {{- end }}
volumes:
  - name: cache
    {{- /* A gateway needs only the tokenizer, and the claim could tie it to a GPU node. */}}
    {{- $needsClaim := or $hasGpu (isAbs $values.model) }}
    {{- range $values.models }}
    {{- $needsClaim = or $needsClaim (regexMatch "\"/cache/" (toJson (omit . "lora_modules" "vllmArgs"))) }}
    {{- end }}
    {{- if and $values.cache.existingClaim $needsClaim }}
    persistentVolumeClaim: {claimName: {{ $values.cache.existingClaim }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - name: tmp
    emptyDir: {}
  {{- if $hasGpu }}
  - name: shm
    emptyDir: {medium: Memory, sizeLimit: {{ $values.gpu.sharedMemory }}}
  {{- end }}
  {{- if $hasKeys }}
  - name: keys
    secret:
      secretName: {{ $secret }}
      items: [{key: api-keys, path: api-keys}]
  {{- end }}
  {{- if $hasConfig }}
  {{- /* The whole of both, in one volume: a change then reaches a running pod, all at once. */}}
  - name: config
    projected:
      sources:
        - configMap: {name: {{ include "tokenway.name" $root }}}
        - secret: {name: {{ $secret }}}
  {{- end }}
{{- end }}
