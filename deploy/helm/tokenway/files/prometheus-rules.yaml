# For `rule_files` in Prometheus' configuration. The chart's PrometheusRule is made from this file.
groups:
  - name: tokenway
    rules:
      - alert: TokenwayStoreFull
        expr: sum by (namespace, job, kind, key) (increase(tokenway_store_refusals_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            The store had no room for a {{ $labels.kind }}{{ with $labels.key }} of the key {{ . }}{{ end }}.
          description: >-
            What is stored stays, but new sessions are refused, or new responses are not stored.
            Export and delete what is no longer needed, or raise --record-bytes for sessions and
            --stored-responses-bytes for responses. Check that the store's disk or memory has room.
      - alert: TokenwayStoreDown
        expr: min by (namespace, job, kind) (tokenway_store_up) == 0
        # Longer than a restart of Valkey.
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A gateway has not reached its {{ $labels.kind }} store for two minutes."
          description: >-
            Sessions and responses can be neither read nor kept, and each process holds quotas by
            itself. The gateway's log names the cause.
