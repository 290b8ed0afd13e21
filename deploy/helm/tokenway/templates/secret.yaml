{{- $given := .Values.secret }}
{{- $hasValues := compact (values (pick $given "apiKeys" "keys" "hfToken" "upstreamKey" "upstreamKeys" "valkeyPassword")) }}
{{- if and $given.existing $hasValues }}
{{- fail "secret.existing replaces the other values under secret: put them in that Secret." }}
{{- end }}
{{- $hasGateways := include "tokenway.hasGateways" . }}
{{- $hasValkey := (.Values.valkey).enabled }}
{{- $isNeeded := or $given.apiKeys $given.hfToken $given.valkeyPassword .Values.keys $hasGateways $hasValkey }}
{{- if and (not $given.existing) $isNeeded }}
{{- $name := include "tokenway.name" . }}
{{- /* An upgrade keeps what was generated, or new pods could not talk to old ones. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict -}}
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
  {{- range $prefix, $keys := dict "key" $given.keys "upstream-key" $given.upstreamKeys }}
  {{- range $name, $key := $keys }}
  {{ $prefix }}-{{ $name }}: {{ include "tokenway.text" $key | b64enc | quote }}
  {{- end }}
  {{- end }}
  {{- with $given.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
  {{- if $hasGateways }}
  upstream-key: {{ coalesce (b64enc $given.upstreamKey) (get $kept "upstream-key") (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
  {{- if $given.valkeyPassword }}
  valkey-password: {{ include "tokenway.text" $given.valkeyPassword | b64enc | quote }}
  {{- else if $hasValkey }}
  valkey-password: {{ get $kept "valkey-password" | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
