{{- $given := .Values.secret }}
{{- if and $given.existing (or $given.apiKeys $given.hfToken $given.upstreamKey) }}
{{- fail "secret.existing replaces the other values under secret: put them in that Secret." }}
{{- end }}
{{- if and (not $given.existing) (or $given.apiKeys $given.hfToken .Values.gateway.enabled) }}
{{- $name := include "tokenway.name" . -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.labels" (list . "keys") | nindent 4 }}
data:
  {{- with $given.apiKeys }}
  {{- if not (kindIs "slice" .) }}
  {{- fail "secret.apiKeys is a list, as in --set 'secret.apiKeys={KEY}'." }}
  {{- end }}
  api-keys: {{ join "\n" . | b64enc | quote }}
  metrics-key: {{ first . | toString | b64enc | quote }}
  {{- end }}
  {{- with $given.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
  {{- if .Values.gateway.enabled }}
  {{- /* An upgrade keeps a generated key, or new pods could not talk to old ones. */}}
  {{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "upstream-key" "" }}
  upstream-key: {{ coalesce (b64enc $given.upstreamKey) $kept (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
