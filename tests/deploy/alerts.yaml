# For `promtool test rules`. test_alerts.py supplies rules.yaml.
rule_files: [rules.yaml]
tests:
  - name: one refusal alerts for its key and kind, until a quarter of an hour has passed
    interval: 1m
    input_series:
      - series: tokenway_store_refusals_total{namespace="default", service="tokenway", job="a", instance="1", kind="session", key="rl"}
        values: 0+0x5 1+0x30
      - series: tokenway_store_refusals_total{namespace="default", service="tokenway", job="a", instance="1", kind="session", key="web"}
        values: 0+0x35
    alert_rule_test:
      - {eval_time: 5m, alertname: TokenwayStoreFull}
      - eval_time: 6m
        alertname: TokenwayStoreFull
        exp_alerts:
          - exp_labels: {severity: critical, namespace: default, job: a, kind: session, key: rl}
            exp_annotations:
              summary: The store had no room for a session of the key rl.
              description: >-
                What is stored stays, but new sessions are refused, or new responses are not stored.
                Export and delete what is no longer needed, or raise --record-bytes for sessions and
                --stored-responses-bytes for responses. Check that the store's disk or memory has room.
      - {eval_time: 25m, alertname: TokenwayStoreFull}

  - name: neither old refusals nor a restart alerts
    interval: 1m
    input_series:
      - series: tokenway_store_refusals_total{namespace="default", service="tokenway", job="a", instance="1", kind="response", key="web"}
        values: 7+0x20 0+0x20
    alert_rule_test:
      - {eval_time: 20m, alertname: TokenwayStoreFull}
      - {eval_time: 25m, alertname: TokenwayStoreFull}

  - name: one gateway that stays without its store alerts, and a short gap does not
    interval: 1m
    input_series:
      - series: tokenway_store_up{namespace="default", service="tokenway", job="a", instance="1", kind="valkey"}
        values: 1 0 0 1 1 0+0x10
      - series: tokenway_store_up{namespace="default", service="tokenway", job="a", instance="2", kind="valkey"}
        values: 1+0x15
    alert_rule_test:
      - {eval_time: 2m, alertname: TokenwayStoreDown}
      - eval_time: 7m
        alertname: TokenwayStoreDown
        exp_alerts:
          - exp_labels: {severity: critical, namespace: default, job: a, kind: valkey}
            exp_annotations:
              summary: A gateway has not reached its valkey store for two minutes.
              description: >-
                Sessions and responses can be neither read nor kept, and each process holds quotas by
                itself. The gateway's log names the cause.
