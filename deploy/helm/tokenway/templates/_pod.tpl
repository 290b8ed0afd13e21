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
{{- include "tokenway.tensorParallelArg" (list $values $role) }}
{{- include "tokenway.words" $values.vllmArgs }}
{{- end }}
{{- end }}

{{- define "tokenway.pod" -}}
{{- $root := first . }}
{{- $role := index . 1 }}
{{- $values := $root.Values }}
{{- $isReplica := eq $role "vllm" }}
{{- $isSglang := and $isReplica (eq (include "tokenway.engine" $values) "sglang") }}
{{- $hasGpu := ne $role "gateway" }}
{{- $own := ternary $values.gpu $values.gateway $hasGpu }}
{{- $secret := include "tokenway.secret" $root }}
{{- $hasKeys := and (not $isReplica) (include "tokenway.hasApiKeys" $root) }}
{{- $hasConfig := and (not $isReplica) (include "tokenway.hasConfig" $root) }}
{{- $valkey := and (not $isReplica) (include "tokenway.valkey" $root) }}
{{- $state := and (not $isReplica) (include "tokenway.state" $root | fromYaml) }}
{{- if $state }}
{{- $own = include "tokenway.asOnlyWriter" (list $root "state" $own) | fromJson }}
{{- end }}
{{- $defaults := dict }}
{{- if not $isReplica }}
{{- $defaults = include "tokenway.storeLimits" $root | fromYaml }}
{{- end }}
{{- if $state }}
{{- $_ := set $defaults "XDG_STATE_HOME" "/state" }}
{{- end }}
{{- if $isSglang }}
{{- /* So that its logprobs are vLLM's, and that a pause fails no probe. */}}
{{- $_ := set $defaults "SGLANG_RETURN_ORIGINAL_LOGPROB" "1" }}
{{- $_ := set $defaults "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION" "0" }}
{{- else if $hasGpu }}
{{- $_ := set $defaults "VLLM_ENGINE_READY_TIMEOUT_S" (int $values.timing.startup | toString) }}
{{- end }}
{{- /* Server-side apply refuses a name that is listed twice. */}}
{{- range $values.env }}
{{- $_ := unset $defaults .name }}
{{- end }}
{{- $preStop := ternary $values.timing.replicaPreStop $values.timing.preStop $isReplica }}
{{- $started := ternary "/health" "/live" $isReplica -}}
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
  - name: {{ ternary "sglang" $role $isSglang }}
    {{- if $isSglang }}
    image: {{ required "Set image.sglang." $values.image.sglang }}
    command: [python3, -m, sglang.launch_server]
    {{- else if $isReplica }}
    image: {{ $values.image.vllm }}
    command: [vllm, serve]
    {{- else }}
    image: {{ $values.image.repository }}:{{ $values.image.tag | default $root.Chart.AppVersion }}-{{ $role }}
    {{- end }}
    {{- if $isSglang }}
    args: {{- include "tokenway.sglangArgs" $values | trim | nindent 6 }}
    {{- else }}
    args: {{- include "tokenway.args" . | trim | nindent 6 }}
    {{- end }}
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
      {{- with $valkey }}
      - {name: TOKENWAY_STORE, value: {{ quote . }}}
      - name: TOKENWAY_STORE_PASSWORD
        valueFrom:
          secretKeyRef: {name: {{ $secret }}, key: valkey-password, optional: true}
      {{- end }}
      {{- /* With models these are in the file, since a variable would hold for every model. */}}
      {{- $hasOneUpstream := and (eq $role "gateway") (not $values.models) }}
      {{- if $hasOneUpstream }}
      - name: TOKENWAY_UPSTREAM
        value: http://{{ include "tokenway.name" $root }}-{{ include "tokenway.engine" $values }}.{{ $root.Release.Namespace }}.svc:8000
      {{- end }}
      {{- if or $isReplica $hasOneUpstream }}
      - name: {{ ternary (ternary "SGLANG_ADMIN_API_KEY" "VLLM_API_KEY" $isSglang) "TOKENWAY_UPSTREAM_API_KEY" $isReplica }}
        valueFrom:
          secretKeyRef: {name: {{ $secret }}, key: upstream-key}
      {{- end }}
      {{- range $name, $value := $defaults }}
      - {name: {{ $name }}, value: {{ quote $value }}}
      {{- end }}
      {{- range $values.env }}
      - {{ toJson . }}
      {{- end }}
    ports:
      - {name: http, containerPort: 8000}
    startupProbe:
      httpGet: {path: {{ $started }}, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: {{ div (add $values.timing.startup 4) 5 }}
    readinessProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: 2
    livenessProbe:
      periodSeconds: 10
      timeoutSeconds: 10
      {{- if and $isReplica (not $isSglang) }}
      exec:
        command:
          - python3
          - -c
          - | {{- $root.Files.Get "files/engine_is_alive.py" | trim | nindent 12 }}
          - "8000"
          - "5"
      {{- /* One step of an engine can be silent for minutes. */}}
      failureThreshold: {{ div (add ($values.timing.hang | default 300) 9) 10 }}
      # A hung engine has nothing to drain.
      terminationGracePeriodSeconds: 10
      {{- else }}
      httpGet: {path: {{ $started }}, port: http}
      failureThreshold: 3
      {{- end }}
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
      {{- if $state }}
      - {name: state, mountPath: /state}
      {{- end }}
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
    {{- $needsClaim = or $needsClaim (regexMatch "\"/cache/" (toJson (omit . "lora_modules" "vllmArgs" "sglangArgs"))) }}
    {{- end }}
    {{- if and $values.cache.existingClaim $needsClaim }}
    persistentVolumeClaim: {claimName: {{ $values.cache.existingClaim }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - name: tmp
    emptyDir: {}
  {{- with $state }}
  - name: state
    {{- if .claim }}
    persistentVolumeClaim: {claimName: {{ .claim }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- end }}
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
