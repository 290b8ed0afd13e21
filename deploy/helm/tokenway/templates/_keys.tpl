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

{{/* The key in the Secret with which Prometheus sees every series, if it needs one. */}}
{{- define "tokenway.metricsKey" -}}
{{- $found := "" }}
{{- $wanted := .Values.serviceMonitor.keyName }}
{{- range include "tokenway.keys" . | fromYamlArray }}
{{- if and .admin (eq (toString .key_file) (print "/config/key-" $wanted)) }}
{{- $found = base .key_file }}
{{- end }}
{{- end }}
{{- if and (not $wanted) (include "tokenway.hasApiKeys" .) }}
{{- $found = "metrics-key" }}
{{- end }}
{{- if and (not $found) (or $wanted .Values.keys) }}
{{- fail "Set serviceMonitor.keyName to an admin among keys whose value is in the Secret. Another key sees only its own series." }}
{{- end }}
{{- $found }}
{{- end }}
