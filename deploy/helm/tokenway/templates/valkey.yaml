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
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # It is the only record of usage.
spec:
  accessModes: [ReadWriteOnce]
  {{- with $own.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $own.storage }}}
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
      annotations:
        checksum/secret: {{ toJson (pick .Values.secret "valkeyPassword") | sha256sum | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- include "tokenway.userAndPlace" (list . $own) | nindent 6 }}
      containers:
        - name: valkey
          image: {{ $own.image }}
          command: [valkey-server]
          args: [--dir, /data, --appendonly, "yes", --save, "", --requirepass, $(VALKEY_PASSWORD)]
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
