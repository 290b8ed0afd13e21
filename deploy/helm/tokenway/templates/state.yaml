{{- $state := include "tokenway.state" . | fromYaml }}
{{- if and $state.claim (not $state.existingClaim) }}
{{- include "tokenway.claim" (list . "state" $state) }}
{{- end }}
