{{- $own := .Values.valkey | default dict }}
{{- if and $own.enabled $own.url }}
{{- fail "Set valkey.enabled to run a Valkey, or valkey.url to use yours, but not both." }}
{{- end }}
{{- if regexMatch "://[^/]*:.*@|[?&]password=" ($own.url | default "") }}
{{- fail "valkey.url must not hold the password. Set secret.valkeyPassword." }}
{{- end }}
{{- if $own.enabled }}
{{- $name := include "tokenway.nameOf" (list . "valkey") }}
{{- $labels := include "tokenway.labels" (list . "valkey") -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tokenway.labels" (list . (include "tokenway.front" .)) | nindent 14 }}
      ports:
        - {port: 6379}
{{- if $own.storage }}
---
{{ include "tokenway.claim" (list . "valkey" $own) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  # Two servers must not write one file. Gateways serve on in the gap.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
        {{ include "tokenway.writerLabel" (list . "valkey") }}
      annotations:
        checksum/secret: {{ toJson (pick .Values.secret "valkeyPassword") | sha256sum | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- $placed := include "tokenway.asOnlyWriter" (list . "valkey" $own) | fromJson }}
      {{- include "tokenway.userAndPlace" (list . $placed) | nindent 6 }}
      containers:
        - name: valkey
          image: {{ $own.image }}
          command: [valkey-server]
          # A write is on the disk before it is acknowledged, and nothing is evicted.
          args:
            [--dir, /data, --appendonly, "yes", --appendfsync, always, --save, "",
             --maxmemory-policy, noeviction, --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "tokenway.secret" . }}, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{ toJson $own.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          {{- if $own.storage }}
          persistentVolumeClaim: {claimName: {{ $name }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
