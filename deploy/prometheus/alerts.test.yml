# promtool test rules alerts.test.yml
# Each check lists all that fires, so that no other alert can go off unnoticed.
rule_files: [alerts.yml]

tests:
  - name: a daemon that stays down alerts, and a restart does not
    interval: 1m
    input_series:
      - { series: 'up{job="nats-custody"}', values: 1 0 1 0x5 }
    promql_expr_test:
      - { eval_time: 2m, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [] }
      - { eval_time: 6m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyDown"}', value: 1 }] }

  - name: a missing scrape job alerts
    interval: 1m
    input_series: []
    promql_expr_test:
      - { eval_time: 3m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyDown"}', value: 1 }] }

  - name: a rollback alerts at once, and a witness that is out of reach after a quarter of an hour
    interval: 1m
    input_series:
      - { series: 'up{job="nats-custody"}', values: 1x30 }
      - { series: 'nats_sinks_holding{destination="witness w1"}', values: 1x30 }
      - { series: 'nats_sinks_witness_rollback{witness="w1"}', values: 0 1 0x30 }
      - { series: 'nats_sinks_unwitnessed_seconds{witness="w1"}', values: 0+60x30 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyRollback"}', value: 1 }] }
      - { eval_time: 10m, expr: *firing, exp_samples: [] }
      - { eval_time: 20m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyNotWitnessed"}', value: 1 }] }

  - name: a store outage alerts until it ends
    interval: 1m
    input_series:
      - &up { series: 'up{job="nats-custody"}', values: 1x150 }
      - { series: 'nats_sinks_state{state="store_unavailable"}', values: 0 1 1 1 0 }
      - { series: 'nats_sinks_holding{destination="store"}', values: 1x10 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing, exp_samples: [] }
      - { eval_time: 3m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyStoreUnavailable"}', value: 1 }] }
      - { eval_time: 8m, expr: *firing, exp_samples: [] }

  - name: a long loss of NATS alerts
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_state{state="nats_unavailable"}', values: 1 0 1x5 }
    promql_expr_test:
      - { eval_time: 3m, expr: *firing, exp_samples: [] }
      - { eval_time: 5m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyNatsUnavailable"}', value: 1 }] }

  - name: a stuck daemon alerts, and an idle one does not
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_state{state="idle"}', values: 1x5 0x5 }
      - { series: 'nats_sinks_state{state="stuck"}', values: 0x5 1x5 }
    promql_expr_test:
      - { eval_time: 5m, expr: *firing, exp_samples: [] }
      - { eval_time: 8m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyNotProgressing"}', value: 1 }] }

  - name: a stalled daemon alerts
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_state{state="stalled"}', values: 1x5 }
    promql_expr_test:
      - { eval_time: 2m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyNotProgressing"}', value: 1 }] }

  - name: a start that never ends alerts
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_ready', values: 0x40 }
    promql_expr_test:
      - { eval_time: 20m, expr: *firing, exp_samples: [] }
      - { eval_time: 35m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyNotReady"}', value: 1 }] }

  - name: a dead-letter outage alerts
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_holding{destination="dlq"}', values: 1x10 }
    promql_expr_test:
      - { eval_time: 4m, expr: *firing, exp_samples: [] }
      - { eval_time: 6m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyMessagesHeld"}', value: 1 }] }

  - name: a loss alerts until it is accepted
    interval: 1m
    input_series:
      - *up
      - { series: nats_sinks_unaccepted_loss_messages, values: 0x10 5x100 0x20 }
    promql_expr_test:
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 12m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyMessagesLost"}', value: 1 }] }
      - { eval_time: 110m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyMessagesLost"}', value: 1 }] }
      - { eval_time: 115m, expr: *firing, exp_samples: [] }

  - name: a disk that is full within three days alerts
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_store_bytes{kind="free"}', values: 100000-1x30 99970-500x120 }
    promql_expr_test:
      - { eval_time: 70m, expr: *firing, exp_samples: [] }
      - { eval_time: 140m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyDiskFilling"}', value: 1 }] }

  - name: a quarantined message alerts, and stored ones do not
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_outcomes_total{outcome="stored"}', values: 0+9x30 }
      - { series: 'nats_sinks_outcomes_total{outcome="quarantined"}', values: 0x3 1x30 }
    promql_expr_test:
      - { eval_time: 3m, expr: *firing, exp_samples: [] }
      - { eval_time: 5m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyQuarantining"}', value: 1 }] }
      - { eval_time: 25m, expr: *firing, exp_samples: [] }

  - name: a large backlog alerts only while it grows
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_backlog_messages', values: 20000+1000x20 39000-1000x20 }
    promql_expr_test:
      - { eval_time: 18m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyBacklogGrowing"}', value: 1 }] }
      - { eval_time: 35m, expr: *firing, exp_samples: [] }

  - name: a backlog near a stream's limit alerts
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_source_limit_ratio{source="S/c"}', values: 0.2 0.5 0.8 0.9 0.9 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing, exp_samples: [] }
      - { eval_time: 4m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyStreamNearLimit"}', value: 1 }] }

  - name: uploads alert when they lag or keep failing, and hold no messages
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_upload_lag_seconds', values: 0+60x39 0x40 }
      - { series: 'nats_sinks_holding{destination="uploads"}', values: 0x49 1x30 }
    promql_expr_test:
      - { eval_time: 20m, expr: *firing, exp_samples: [] }
      - { eval_time: 35m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyUploadsBehind"}', value: 1 }] }
      - { eval_time: 60m, expr: *firing, exp_samples: [] }
      - { eval_time: 70m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyUploadsBehind"}', value: 1 }] }

  - name: a follower that is down alerts once it is far behind
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_holding{destination="follower siem"}', values: 1x20 }
      - { series: 'nats_sinks_follower_lag_seconds{follower="siem"}', values: 0+60x20 }
    promql_expr_test:
      - { eval_time: 14m, expr: *firing, exp_samples: [] }
      - { eval_time: 17m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyFollowerBehind"}', value: 1 }] }

  - name: a refused record alerts until its list is cleared
    interval: 1m
    input_series:
      - *up
      - { series: 'nats_sinks_follower_refused_records{follower="siem"}', values: 0 1x5 0x5 }
    promql_expr_test:
      - { eval_time: 3m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyFollowerRefused"}', value: 1 }] }
      - { eval_time: 9m, expr: *firing, exp_samples: [] }

  - name: a failed verification alerts
    interval: 1m
    input_series:
      - *up
      - { series: 'node_systemd_unit_state{name="nats-custody-verify.service", state="failed"}', values: 0 0 1 1 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing, exp_samples: [] }
      - { eval_time: 3m, expr: *firing, exp_samples: [{ labels: '{alertname="CustodyJobFailed"}', value: 1 }] }
