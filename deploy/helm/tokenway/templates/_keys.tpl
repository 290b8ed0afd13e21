{{/* Takes (list $ prefix group name): where a pod finds secret.GROUP.NAME. */}}
{{- define "tokenway.keyFile" -}}
{{- $secret := (first .).Values.secret }}
{{- $group := index . 2 }}
{{- $name := toString (last .) }}
{{- if not (regexMatch "^[\\w.-]+$" $name) }}
{{- fail (printf "A Secret cannot hold the name %q. Use letters, digits, -, _ and dots." $name) }}
{{- end }}
{{- if not (or $secret.existing (get (get $secret $group | default dict) $name)) }}
{{- fail (printf "The key %s has no value. Set secret.%s.%s, or secret.existing." $name $group $name) }}
{{- end -}}
/config/{{ index . 1 }}-{{ $name }}
{{- end }}

{{/* The entries of keys as a YAML list, each with the place of its value. */}}
{{- define "tokenway.keys" -}}
{{- $unused := deepCopy (.Values.secret.keys | default dict) }}
{{- range $index, $given := .Values.keys }}
{{- if not (and (kindIs "map" $given) $given.name) }}
{{- fail (printf "keys[%d] needs a name, as in `- name: web`." $index) }}
{{- end }}
{{- $entry := dict }}
{{- range $field, $value := $given }}
{{- $_ := set $entry (snakecase $field) $value }}
{{- end }}
{{- if hasKey $entry "key" }}
{{- fail (printf "keys[%d]: a key must not go into a ConfigMap. Set secret.keys.%v." $index $entry.name) }}
{{- end }}
{{- if not (or $entry.key_sha256 $entry.key_env $entry.key_file) }}
{{- $_ := set $entry "key_file" (include "tokenway.keyFile" (list $ "key" "keys" $entry.name)) }}
{{- $_ := unset $unused (toString $entry.name) }}
{{- end }}
- {{ toJson $entry }}
{{- end }}
{{- range $name, $_ := $unused }}
{{- fail (printf "Nothing uses secret.keys.%s. Add `- name: %s` to keys." $name $name) }}
{{- end }}
{{- if and .Values.secret.existing (not (or .Values.keys (include "tokenway.hasApiKeys" .))) }}
{{- fail "With secret.existingHasApiKeys false, list keys. Otherwise anyone would be served." }}
{{- end }}
{{- end }}

{{/*
The key in the Secret with which Prometheus sees every request, if it needs one. Beside named keys,
that is an admin's. Where there are only unnamed ones, each sees the sum of the others' counts.
*/}}
{{- define "tokenway.metricsKey" -}}
{{- $wanted := .Values.serviceMonitor.keyName }}
{{- $admins := list }}
{{- range include "tokenway.keys" . | fromYamlArray }}
{{- $file := toString .key_file }}
{{- if and .admin (eq $file (print "/config/key-" ($wanted | default .name))) }}
{{- $admins = append $admins (base $file) }}
{{- end }}
{{- end }}
{{- if $admins }}
{{- first $admins }}
{{- else if or $wanted .Values.keys }}
{{- fail "A ServiceMonitor needs an admin among keys whose value is in the Secret, and serviceMonitor.keyName must be empty or name one. Another key sees only its own series." }}
{{- else if include "tokenway.hasApiKeys" . -}}
metrics-key
{{- end }}
{{- end }}
