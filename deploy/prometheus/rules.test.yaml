rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: percentiles and high delay
    interval: 1m
    input_series:
      - { series: 'runlag:page:url{template="https://{node}:17866"}', values: 1+0x30 }
      - { series: 'runlag_sched_delay_seconds_bucket{instance="slow:17865", le="0.01"}', values: 0+90x30 }
      - { series: 'runlag_sched_delay_seconds_bucket{instance="slow:17865", le="0.11"}', values: 0+100x30 }
      - { series: 'runlag_sched_delay_seconds_bucket{instance="slow:17865", le="+Inf"}', values: 0+100x30 }
      - { series: 'runlag_sched_delay_seconds_bucket{instance="fast:17865", le="0.01"}', values: 0+400x30 }
      - { series: 'runlag_sched_delay_seconds_bucket{instance="fast:17865", le="0.11"}', values: 0+400x30 }
      - { series: 'runlag_sched_delay_seconds_bucket{instance="fast:17865", le="+Inf"}', values: 0+400x30 }
    promql_expr_test:
      - expr: round(1000 * fleet:runlag_sched_delay_seconds:p99_5m)
        eval_time: 10m
        exp_samples: [{ value: 60 }]
    alert_rule_test:
      - { eval_time: 5m, alertname: RunlagHighDelay }
      - eval_time: 20m
        alertname: RunlagHighDelay
        exp_alerts:
          - exp_labels: { severity: warning, instance: "slow:17865" }
            exp_annotations:
              node: slow:17865
              summary: One task in a hundred waits 100ms or more for a CPU.
              command: runlag explain --since 30m
              link: https://slow:17866/?since=@300&until=@1200

  - name: causes, with a name that needs quoting
    interval: 1m
    input_series:
      - { series: 'runlag:page:url{template="https://proxy/{node}/"}', values: 1+0x30 }
      - { series: 'runlag_cgroup_delay_after_wakeup_seconds_total{node="n1", cgroup="/it''s"}', values: 0+30x30 }
      - { series: 'runlag_cgroup_delay_blocker_seconds_total{node="n1", cgroup="/it''s", blocker="/job"}', values: 0+29x30 }
      - { series: 'runlag_cgroup_delay_blocker_seconds_total{node="n1", cgroup="/it''s", blocker="other"}', values: 0+1x30 }
      - { series: 'runlag_cgroup_delay_cause_seconds_total{node="n1", cgroup="/it''s", cause="throttled"}', values: 0+1x30 }
      - { series: 'runlag_cgroup_run_seconds_total{node="n1", cgroup="/it''s"}', values: 0+30x30 }
      - { series: 'runlag_cgroup_delay_cause_seconds_total{node="n1", cgroup="/job", cause="throttled"}', values: 0+15x30 }
      # A hog with eight threads waits most of all, but hardly ever after a wakeup.
      - { series: 'runlag_cgroup_delay_blocker_seconds_total{node="n1", cgroup="/job", blocker="/it''s"}', values: 0+240x30 }
      - { series: 'runlag_cgroup_delay_after_wakeup_seconds_total{node="n1", cgroup="/job"}', values: 0+1x30 }
      - { series: 'runlag_cgroup_run_seconds_total{node="n1", cgroup="/job"}', values: 0+30x30 }
      - { series: 'runlag_cgroup_info{node="n1", cgroup="/it''s"}', values: 1+0x30 }
      - { series: 'runlag_cgroup_info{node="n1", cgroup="/job", namespace="shop", pod="job-1", pod_uid="u"}', values: 1+0x30 }
    alert_rule_test:
      - eval_time: 20m
        alertname: RunlagNoisyNeighbour
        exp_alerts:
          - exp_labels: { severity: warning, node: n1, cgroup: /it's }
            exp_annotations:
              node: n1
              summary: /it's waits for other cgroups 1s for each second that it runs.
              neighbour: /job (pod shop/job-1)
              command: runlag blame --cgroup '/it'\''s' --since @300 --until @1200
              link: https://proxy/n1/?cgroup=%2Fit%27s&since=@300&until=@1200
      - eval_time: 20m
        alertname: RunlagThrottled
        exp_alerts:
          - exp_labels: { severity: warning, node: n1, cgroup: /job, namespace: shop, pod: job-1 }
            exp_annotations:
              node: n1
              summary: job-1 is held back by a CPU quota 500ms for each second that it runs.
              command: runlag blame --cgroup '/job' --since @300 --until @1200
              link: https://proxy/n1/?cgroup=%2Fjob&since=@300&until=@1200

  - name: an alert goes on while the agent's pod is replaced, and the old one's series linger
    interval: 1m
    input_series:
      - { series: 'runlag_cgroup_delay_cause_seconds_total{instance="n1", namespace="runlag", pod="old", cgroup="/job", cause="throttled"}', values: 0+15x15 }
      - { series: 'runlag_cgroup_run_seconds_total{instance="n1", namespace="runlag", pod="old", cgroup="/job"}', values: 0+30x15 }
      - { series: 'runlag_cgroup_info{instance="n1", namespace="runlag", pod="old", cgroup="/job", exported_namespace="shop", exported_pod="job-1"}', values: 1+0x15 }
      - { series: 'runlag_cgroup_delay_cause_seconds_total{instance="n1", namespace="runlag", pod="new", cgroup="/job", cause="throttled"}', values: _x16 0+15x15 }
      - { series: 'runlag_cgroup_run_seconds_total{instance="n1", namespace="runlag", pod="new", cgroup="/job"}', values: _x16 0+30x15 }
      - { series: 'runlag_cgroup_info{instance="n1", namespace="runlag", pod="new", cgroup="/job", exported_namespace="shop", exported_pod="job-1"}', values: _x16 1+0x15 }
    alert_rule_test:
      - eval_time: 18m
        alertname: RunlagThrottled
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, cgroup: /job, namespace: shop, pod: job-1 }
            exp_annotations:
              node: n1
              summary: job-1 is held back by a CPU quota 500ms for each second that it runs.
              command: runlag blame --cgroup '/job' --since @180 --until @1080
              link: ""

  - name: starvation and loss
    interval: 1m
    input_series:
      - { series: 'runlag_longest_starvation_seconds{node="n1"}', values: 0 0.9 30 0 0 0 0 }
      # A SCHED_IDLE job, or one under a CPU limit.
      - { series: 'runlag_longest_pending_delay_seconds{node="n2"}', values: 30+0x6 }
      - { series: 'runlag_longest_starvation_seconds{node="n2"}', values: 0+0x6 }
      - { series: 'runlag_lost_total{node="n1", stage="task_table"}', values: 0+5x30 }
      - { series: 'runlag_lost_total{node="n1", stage="incident"}', values: 0+5x30 }
    alert_rule_test:
      - { eval_time: 1m, alertname: RunlagStarvation }
      - { eval_time: 6m, alertname: RunlagStarvation }
      - eval_time: 3m
        alertname: RunlagStarvation
        exp_alerts:
          - exp_labels: { severity: critical, node: n1 }
            exp_annotations:
              node: n1
              summary: A task has been runnable for 30s without getting a CPU.
              command: runlag explain --since 30m --min-delay 5s
              link: ""
      - eval_time: 20m
        alertname: RunlagDataLoss
        exp_alerts:
          - exp_labels: { severity: warning, node: n1, stage: task_table }
            exp_annotations:
              node: n1
              summary: The agent keeps losing data at the stage task_table.
              command: runlag doctor
              link: ""
