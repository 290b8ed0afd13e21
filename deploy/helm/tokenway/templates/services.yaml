{{- $front := include "tokenway.labels" (list . (include "tokenway.front" .)) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenway.name" . }}
  labels: {{- $front | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- $front | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
{{- range include "tokenway.workloads" . | fromYamlArray }}
{{- if eq .role "vllm" }}
{{- $replicas := include "tokenway.labels" (list $ .component) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenway.nameOf" (list $ .component) }}
  labels: {{- $replicas | nindent 4 }}
spec:
  # Headless: the name resolves to every ready replica, and gateways choose among them.
  clusterIP: None
  selector: {{- $replicas | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
{{- end }}
