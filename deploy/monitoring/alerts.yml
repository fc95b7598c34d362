# Prometheus alert rules. docs/operations/monitoring.md describes how to load them.
groups:
  - name: rollout-service
    rules:
      - alert: RolloutReplicaDown
        expr: up{job="rollout"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
      - alert: RolloutInvariantViolated
        expr: sum by (job) (increase(rollout_invariant_violations_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: An episode violated an invariant and was not delivered. The log contains its task id.
      - alert: RolloutTaskCrashed
        expr: sum by (job) (increase(rollout_crashes_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A task crashed a replica, or failed with an internal error of the service.
      - alert: RolloutEngineDown
        expr: min by (job, engine) (rollout_engine_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.engine }} is unavailable. GET /v1/engines reports the reason."
      - alert: RolloutEpisodesFailing
        expr: >-
          sum by (job, env) (increase(rollout_episodes_total{ending="failed"}[5m])) >= 20
          and
          sum by (job, env) (rate(rollout_episodes_total{ending="failed"}[5m]))
          / sum by (job, env) (rate(rollout_episodes_total[5m])) > 0.1
        labels: {severity: warning}
        annotations:
          summary: "More than 10% of the episodes of environment {{ $labels.env }} fail."
      - alert: RolloutRunStalled
        expr: max by (job) (rollout_stalled_runs) > 0
        labels: {severity: warning}
        annotations:
          summary: A run has pending tasks, and has finished none for stall_s.
      - alert: RolloutEventLoopLagging
        expr: >-
          rate(rollout_event_loop_lag_seconds_sum[5m]) / rate(rollout_event_loop_lag_seconds_count[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is CPU-bound, or an async tool blocks its event loop."
      - alert: RolloutCallsStuck
        expr: rollout_stuck_calls > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Calls into environment {{ $labels.env }} are still running after their timeout. Set isolated = true so that they can be terminated."
      - alert: RolloutNotificationsFailing
        expr: sum by (job) (increase(rollout_notifications_total{result="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Sending to a notify URL failed. The log contains the notifications.
