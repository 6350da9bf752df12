# docs/administrators/operations.md says what to do about each.
groups:
  - name: witgate
    rules:
      - alert: WitgateHasNoLeader
        expr: absent(witgate_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No witgate replica holds the lease, so nothing is repaired and no status is written."}
      - alert: WitgateIsUnreachable
        expr: sum by (name) (rate(apiserver_admission_webhook_rejection_count{name=~".+\\.witgate\\.dev", error_type="calling_webhook_error"}[5m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The API server cannot call {{ $labels.name }}, and refuses requests because of it."}
      - alert: WitgateEnforcementIsOff
        expr: min(witgate_enforcing) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Webhook rules are missing or a replica's view is out of date, so policies may not be enforced."}
      - alert: WitgateViewIsStale
        expr: witgate_view_age_seconds > 60
        labels: {severity: warning}
        annotations: {summary: "A watch of {{ $labels.pod }} has been broken for over a minute, so it misses changes."}
      - alert: WitgateTaskPanicked
        expr: increase(witgate_task_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The work for a template, or for an owner's audit, panicked and began again."}
      - alert: WitgateCertificateNeedsRenewal
        # Renewal is due when a third of the lifetime is left.
        expr: min(witgate_certificate_remaining_ratio) < 0.15
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The Secret witgate-tls holds no usable certificate, or one that is overdue for renewal."}
      - alert: WitgateAdmissionIsSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(witgate_admission_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One admission in a hundred takes more than a second."}
      # A tenant's own failures are for the tenant, who sees them in status and Events.
      - alert: WitgateClusterPolicyIsFailing
        expr: sum by (kind, name) (rate(witgate_policy_findings_total{result="error", owner=""}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.kind }} {{ $labels.name }} fails on requests that it should judge."}
      - alert: WitgateClusterResourceIsNotReady
        expr: max by (kind, name) (witgate_not_ready{owner="", reason!~"Paused|EnforcementOff"})
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.kind }} {{ $labels.name }} is not in force."}
