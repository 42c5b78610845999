# Alerts name the host by its `node` label, or by `instance` where the scrape adds none.
#
# To give every alert a `link` to the agent's page, add this rule in a file of your own. In the
# template, {node} is the host's name as above and {host} is `instance`, both without a port.
#
#   - record: runlag:page:url
#     expr: vector(1)
#     labels: { template: "https://{host}:17866/" }
groups:
  - name: runlag.records
    rules:
      - record: instance:runlag_sched_delay_seconds:p99_5m
        expr: histogram_quantile(0.99, rate(runlag_sched_delay_seconds_bucket[5m]))
      - record: le:runlag_sched_delay_seconds_bucket:rate5m
        expr: sum by (le) (rate(runlag_sched_delay_seconds_bucket[5m]))
      - record: fleet:runlag_sched_delay_seconds:p50_5m
        expr: histogram_quantile(0.5, le:runlag_sched_delay_seconds_bucket:rate5m)
      - record: fleet:runlag_sched_delay_seconds:p99_5m
        expr: histogram_quantile(0.99, le:runlag_sched_delay_seconds_bucket:rate5m)
      - record: fleet:runlag_sched_delay_seconds:p999_5m
        expr: histogram_quantile(0.999, le:runlag_sched_delay_seconds_bucket:rate5m)

  - name: runlag.alerts
    rules:
      # One series for each cgroup, with its own pod's `namespace` and `pod`, or with neither.
      # A scrape may add labels of these names for the agent's pod. Prometheus then renames the
      # cgroup's to `exported_*`, unless honor_labels is set. runlag_build_info shows the agent's.
      - record: cgroup:runlag_cgroup_info:pod
        expr: |-
          group without (unit, pod_uid, container, exported_namespace, exported_pod, exported_container) (
            label_replace(
              label_replace(group without (pod) (runlag_cgroup_info{exported_pod!=""}), "pod", "$1", "exported_pod", "(.+)")
              or (runlag_cgroup_info{exported_pod="", pod!=""} unless on (instance, pod) runlag_build_info),
              "namespace", "$1", "exported_namespace", "(.+)"))
          or ignoring (namespace, pod)
          group without (unit, namespace, pod, pod_uid, container, exported_namespace, exported_pod, exported_container) (runlag_cgroup_info)

      - alert: RunlagHighDelay
        expr: instance:runlag_sched_delay_seconds:p99_5m > 0.02
        for: 10m
        labels: { severity: warning }
        annotations:
          node: &node "{{ or $labels.node $labels.instance }}"
          summary: One task in a hundred waits {{ $value | humanizeDuration }} or more for a CPU.
          command: runlag explain --since 30m
          link: &link >-
            {{ with query "runlag:page:url" }}{{ $host := reReplaceAll ":[0-9]+$" "" $labels.instance
            }}{{ . | first | label "template" | reReplaceAll "[{]node[}]" (or $labels.node $host)
            | reReplaceAll "[{]host[}]" $host | reReplaceAll "/?$" "/"
            }}?{{ with $labels.cgroup }}cgroup={{ urlquery . }}&{{ end
            }}since=@{{ query "time() - 900" | first | value | printf "%.0f"
            }}&until=@{{ query "time()" | first | value | printf "%.0f" }}{{ end }}

      # Who delays whom, with the blocker's pod where it has one.
      - record: cgroup:runlag_cgroup_delay_blocker_seconds:rate5m
        expr: |-
          (sum without (namespace, pod, container) (rate(runlag_cgroup_delay_blocker_seconds_total{blocker!="other"}[5m])) > 0.005)
          * ignoring (cgroup, blocker_namespace, blocker_pod) group_left (blocker_namespace, blocker_pod)
          group without (cgroup, namespace, pod) (
            label_replace(label_replace(label_replace(cgroup:runlag_cgroup_info:pod,
              "blocker", "$1", "cgroup", "(.+)"), "blocker_namespace", "$1", "namespace", "(.+)"), "blocker_pod", "$1", "pod", "(.+)"))

      # Seconds waited for other cgroups per second of running, where that is not trivial. Only delay
      # after a wakeup counts: a CPU hog is always waiting, and seldom wakes.
      - alert: RunlagNoisyNeighbour
        expr: >-
          ((sum without (namespace, pod, container)
          (rate(runlag_cgroup_delay_after_wakeup_seconds_total{cgroup!="other"}[5m])) > 0.05)
          / sum without (namespace, pod, container) (rate(runlag_cgroup_run_seconds_total[5m])) > 0.5)
          * ignoring (namespace, pod) group_left (namespace, pod) cgroup:runlag_cgroup_info:pod
        for: 10m
        labels: { severity: warning }
        annotations:
          node: *node
          summary: "{{ or $labels.pod $labels.cgroup }} waits for other cgroups {{ $value | humanizeDuration }} for each second that it runs."
          # Not a label, so that the alert goes on when one neighbour follows another.
          neighbour: >-
            {{ range printf "topk(1, cgroup:runlag_cgroup_delay_blocker_seconds:rate5m{instance=%q, cgroup=%q})" $labels.instance $labels.cgroup | query
            }}{{ .Labels.blocker }}{{ if .Labels.blocker_pod }} (pod {{ .Labels.blocker_namespace }}/{{ .Labels.blocker_pod }}){{ end
            }}{{ else }}many small ones{{ end }}
          # The path is its owner's text, so it is quoted for the shell.
          command: &blame-cgroup >-
            runlag blame --cgroup '{{ reReplaceAll "'" "'\\''" $labels.cgroup }}'
            --since @{{ query "time() - 900" | first | value | printf "%.0f" }}
            --until @{{ query "time()" | first | value | printf "%.0f" }}
          link: *link

      - alert: RunlagThrottled
        expr: >-
          ((sum without (cause, namespace, pod, container)
          (rate(runlag_cgroup_delay_cause_seconds_total{cause="throttled", cgroup!="other"}[5m])) > 0.05)
          / sum without (namespace, pod, container) (rate(runlag_cgroup_run_seconds_total[5m])) > 0.25)
          * ignoring (namespace, pod) group_left (namespace, pod) cgroup:runlag_cgroup_info:pod
        for: 10m
        labels: { severity: warning }
        annotations:
          node: *node
          summary: "{{ or $labels.pod $labels.cgroup }} is held back by a CPU quota {{ $value | humanizeDuration }} for each second that it runs."
          command: *blame-cgroup
          link: *link

      # The gauge leaves out tasks that asked to run last, and time held back by a CPU limit.
      - alert: RunlagStarvation
        expr: max_over_time(runlag_longest_starvation_seconds[2m]) > 5
        labels: { severity: critical }
        annotations:
          node: *node
          summary: A task has been runnable for {{ $value | humanizeDuration }} without getting a CPU.
          command: runlag explain --since 30m --min-delay 5s
          link: *link

      # Incidents dropped in a burst and records that a slow client missed affect no metric.
      - alert: RunlagDataLoss
        expr: rate(runlag_lost_total{stage=~"task_table|cgroup_table|added_cpu|store|report"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          node: *node
          summary: The agent keeps losing data at the stage {{ $labels.stage }}.
          command: runlag doctor
          link: *link
