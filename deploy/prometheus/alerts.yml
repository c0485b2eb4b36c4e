groups:
  - name: nats-custody
    rules:
      - alert: CustodyDown
        expr: up{job="nats-custody"} == 0 or absent(up{job="nats-custody"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The daemon does not answer. Its log says why it stopped.

      - alert: CustodyStoreUnavailable
        expr: nats_sinks_state{state="store_unavailable"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The store fails or hangs. Messages wait in the stream until it is fixed.

      - alert: CustodyNatsUnavailable
        expr: nats_sinks_state{state="nats_unavailable"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The daemon has lost NATS and is reconnecting.

      - alert: CustodyNotProgressing
        expr: sum without (state) (nats_sinks_state{state=~"stuck|stalled"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The daemon is stuck, or stores nothing although messages wait. See nats-sink status.

      - alert: CustodyNotReady
        expr: nats_sinks_ready == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The daemon has not been ready for half an hour. See nats-sink status.

      - alert: CustodyMessagesHeld
        expr: nats_sinks_holding{destination!~"store|uploads.*|follower .*|witness .*"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The dead-letter stream or the artifact store fails, and some messages wait for it.

      # The daemon counts these from the log, so a restart does not end the alert. `accept-loss` does.
      - alert: CustodyMessagesLost
        expr: nats_sinks_unaccepted_loss_messages > 0
        labels: { severity: critical }
        annotations:
          summary: Messages are or may be lost. See nats-sink coverage, mend the cause, then run accept-loss.

      - alert: CustodyQuarantining
        expr: increase(nats_sinks_outcomes_total{outcome="quarantined"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Messages were quarantined. See nats-sink quarantine list.

      - alert: CustodyBacklogGrowing
        expr: nats_sinks_backlog_messages > 10000 and deriv(nats_sinks_backlog_messages[10m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Messages arrive faster than they are stored.

      - alert: CustodyFollowerBehind
        expr: nats_sinks_follower_lag_seconds > 900
        labels: { severity: warning }
        annotations:
          summary: A follower is a quarter of an hour behind, and retention waits for it. The daemon's log says why.

      - alert: CustodyFollowerRefused
        expr: nats_sinks_follower_refused_records > 0
        labels: { severity: warning }
        annotations:
          summary: A follower has passed records that were refused. See nats-sink followers.

      - alert: CustodyRollback
        expr: nats_sinks_witness_rollback == 1
        labels: { severity: critical }
        annotations:
          summary: A witness has seen a larger or another log, so the store was rolled back or rewritten. See nats-sink status.

      - alert: CustodyNotWitnessed
        expr: nats_sinks_unwitnessed_seconds > 900
        labels: { severity: warning }
        annotations:
          summary: A witness or the timestamp authority is a quarter of an hour behind. The daemon's log says why.

      - alert: CustodyDiskFilling
        expr: predict_linear(nats_sinks_store_bytes{kind="free"}[6h], 3 * 86400) < 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: At this rate the store's disk is full within three days. Add space, or compress.

      - alert: CustodyStreamNearLimit
        expr: nats_sinks_source_limit_ratio > 0.7
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A source is so far behind that its stream's limit will soon evict messages. Raise it, or the rate.

      - alert: CustodyUploadsBehind
        expr: nats_sinks_upload_lag_seconds > 900 or ignoring (destination) nats_sinks_holding{destination=~"uploads.*"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The bucket fails or is too slow, so the newest segments have no copy there. The log says why.

      # Needs node_exporter's systemd collector.
      - alert: CustodyJobFailed
        expr: node_systemd_unit_state{name=~"nats-custody-(verify|retention).service", state="failed"} == 1
        labels: { severity: critical }
        annotations:
          summary: The daily verification or retention failed. Its journal says why.
