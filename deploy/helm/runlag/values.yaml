image:
  # Where you pushed the image that `cargo xtask dist` builds.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# metrics: metrics, incidents and who blocked whom.
# stacks:  also the blockers' functions. Uses the host's pid namespace.
# trace:   also hardware trace.
tier: metrics
# SYS_ADMIN for stacks and trace where kernel.perf_event_paranoid is above 2, as on Debian and
# Ubuntu. SYS_RESOURCE on Linux 5.10.
extraCapabilities: []
seccompProfile:
  type: RuntimeDefault
# SELinux denies an ordinary container eBPF and the node's folders. Nodes without SELinux ignore this.
seLinuxOptions:
  type: spc_t

# Any of the agent's settings, such as `incident-threshold: 20ms`.
settings: {}

port: 17865

tls:
  # A Secret with tls.crt and tls.key. If empty, the port serves plain HTTP.
  secretName: ""
  # Serves /metrics only to clients whose certificate comes from that Secret's ca.crt.
  verifyClients: false

# Each incident and each minute's blame as a JSON line in the container's log. Whoever may read that
# log then sees the names of the tasks and functions in every pod.
reports:
  enabled: false

# The read-only API, the pprof endpoint and the page, over TLS. They show the same names.
api:
  enabled: false
  port: 17866
  # "::" for pods with IPv6 addresses; 127.0.0.1 to allow only `kubectl port-forward`.
  address: 0.0.0.0
  # Also opens the port on the node's address.
  hostPort: false
  # A Secret with the key `token`. If empty, the chart makes one, and keeps it across upgrades.
  tokenSecretName: ""
  # A Secret with tls.crt and tls.key. If empty, the chart makes one in the same way.
  tlsSecretName: ""
  # Names for that certificate, besides localhost and 127.0.0.1.
  dnsNames: []
  # A Secret with ca.crt. A client certificate from that authority then serves as the token does.
  clientCaSecretName: ""

# Names pods through the API server, and needs the right to list and watch them.
podNames: true

# Incidents and history stay on the node across restarts.
store:
  hostPath: /var/lib/runlag
  size: 384MiB

# The kernel's maps count as the container's memory: about 30 MiB and 5.6 MiB a CPU up to 64 CPUs,
# and about 500 MiB at 256. The limit leaves as much again for the agent itself.
resources:
  requests: { cpu: 20m, memory: 128Mi }
  limits: { cpu: "1", memory: 1152Mi }

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# Fargate and virtual-kubelet nodes, which cannot run the agent, are excluded on top of this.
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
maxUnavailable: 10%

networkPolicy:
  enabled: false
  # Who may scrape.
  from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # Who may reach the agents' API. `kubectl port-forward` needs no entry.
  apiFrom: []
  # The API server's ports, before and after the Service's translation.
  apiServerPorts: [443, 6443]

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
  # With TLS: ca and serverName, and for verifyClients also cert and keySecret.
  tlsConfig: {}
  metricRelabelings: []
prometheusRule:
  enabled: false
  labels: {}
  # Where a browser finds a node's page, for the alerts' `link`. {node} stands for the node's name.
  pageUrl: ""
