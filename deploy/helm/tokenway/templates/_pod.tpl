{{/* Both take (list $ role). */}}

{{- define "tokenway.args" -}}
{{- $values := (first .).Values }}
{{- $role := last . -}}
- {{ required "Set model, as in --set model=Qwen/Qwen3-8B." $values.model | quote }}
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
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $isReplica := eq $role "vllm" }}
{{- $hasGpu := ne $role "gateway" }}
{{- $own := ternary $values.gpu $values.gateway $hasGpu }}
{{- $secret := include "tokenway.secret" $root }}
{{- $hasKeys := and (not $isReplica) (include "tokenway.hasKeys" $root) }}
{{- $preStop := ternary $values.timing.replicaPreStop $values.timing.preStop $isReplica }}
{{- $live := ternary "/health" "/live" $isReplica -}}
# A Service named tokenway or vllm would set TOKENWAY_PORT or VLLM_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
# As process 1, a server that is still loading would ignore SIGTERM.
shareProcessNamespace: true
# The sleep counts against the grace period, and exiting takes a few seconds more.
terminationGracePeriodSeconds: {{ add $preStop $values.timing.drain 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 2000
  runAsGroup: 0
  fsGroup: 2000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field := list "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
{{- with get $own $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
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
    args: {{- include "tokenway.args" . | nindent 6 }}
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
      {{- if eq $role "gateway" }}
      - name: TOKENWAY_UPSTREAM
        value: http://{{ include "tokenway.name" $root }}-vllm.{{ $root.Release.Namespace }}.svc:8000
      {{- end }}
      {{- if $values.gateway.enabled }}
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
volumes:
  - name: cache
    {{- /* A gateway needs only the tokenizer, and the claim could tie it to a GPU node. */}}
    {{- if and $values.cache.existingClaim (or $hasGpu (isAbs $values.model)) }}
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
{{- end }}
