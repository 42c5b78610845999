# The steps of cluster.rs.

report() {
    for unit in kubelet containerd; do journalctl --no-pager -n 5 -u $unit; done
    kubectl get events -A
    [ ! -e /tmp/forward ] || cat /tmp/forward
    kubectl -n runlag logs daemonset/runlag | cut -c -1500 | tail -30
}
trap '[ $? = 0 ] || report' EXIT

chart() {
    helm upgrade --install runlag "/opt/bin/runlag-$version.tgz" --namespace runlag --create-namespace \
        --set image.repository=registry.example/runlag "$@" >/dev/null
    kubectl -n runlag rollout status daemonset/runlag --timeout 600s >/dev/null
}
runlag() { kubectl -n runlag exec daemonset/runlag -- runlag "$@"; }
scrape() {
    address=$(kubectl -n runlag get pods -o 'jsonpath={.items[0].status.podIP}')
    busybox wget -qO- "http://$address:17865/metrics"
}

# pod NAMESPACE/NAME RESOURCES: another user's loop on CPU 2.
pod() {
    namespace=${1%/*} name=${1#*/}
    kubectl create namespace "$namespace" >/dev/null
    soon default kubectl -n "$namespace" get serviceaccounts
    kubectl -n "$namespace" create --validate=false -f - >/dev/null <<END
apiVersion: v1
kind: Pod
metadata: { name: $name }
spec:
  securityContext: { runAsUser: 1000 }
  containers:
    - name: main
      image: registry.example/perl:1
      resources: $2
      args: ['\$0 = "$name"; syscall 203, 0, 8, my \$cpus = pack "Q", 4; \$n++ while 1']
END
}

install_chart() {
    ctr --namespace k8s.io images import --base-name registry.example/runlag \
        "/opt/bin/runlag-$version.oci.tar" >/dev/null
    chart
    pod shop/api '{}'
    pod jobs/backup '{ requests: { cpu: 2 } }'
}

use_metrics_tier() {
    soon '^api.* pod shop/api .main. waited .* for backup.* pod jobs/backup' runlag explain --pod shop/api
    cat /tmp/output
    soon shop/api runlag incidents --pod shop/api
    incident=$(busybox awk '/shop.api/ { print $1; exit }' /tmp/output)
    has '^runlag_cgroup_info.*namespace="shop",pod="api"' scrape
    has '"comm":"api"' runlag tail --json --pod shop/api --duration 5s
    has '^ok +agent_tier +metrics' runlag doctor
    cat /tmp/output
    agent=/proc/$(busybox pidof runlag)
    has '^Seccomp:.2' cat "$agent/status"
    has enforce cat "$agent/attr/current"
    lacks 'warning|error|backup|Perl_' kubectl -n runlag logs daemonset/runlag
}

use_stacks_tier() {
    chart --set tier=stacks --set 'extraCapabilities={SYS_ADMIN}' --set reports.enabled=true --set api.enabled=true
    soon Perl_ runlag explain --pod shop/api --since 20s
    cat /tmp/output
    has '^ok +agent_tier +stacks' runlag doctor
    lacks '^runlag: (warning|error)' kubectl -n runlag logs daemonset/runlag
    # The store has outlived the first pod.
    has 'no functions were' runlag explain "$incident"
}

# An operator who may read logs and the API's secrets, and forward ports, but may not exec.
operator() { kubectl --as operator -n runlag "$@"; }
secret() { operator get secret "$1" -o "jsonpath={.data.$2}" | base64 -d; }

find_the_neighbour_without_exec() {
    kubectl -n runlag create role operator --verb get,list,create \
        --resource pods/log,pods/portforward >/dev/null
    kubectl -n runlag create role reader --verb get,list --resource pods,secrets >/dev/null
    for role in operator reader; do
        kubectl -n runlag create rolebinding $role --role $role --user operator >/dev/null
    done
    soon '^pod/runlag' operator get pods -o name --field-selector spec.nodeName=node-1
    pod=$(cat /tmp/output)
    has '[Ff]orbidden' fails operator exec "$pod" -- runlag --version

    victim='"host":"node-1".*"namespace":"shop","pod_name":"api"'
    for report in \
        "^..kind.:.incident.,$victim"'.*"comm":"backup","cgroup":"[^"]*","pod":"jobs/backup"[^}]*Perl_' \
        "^..kind.:.blame.,$victim"'.*"blocker_pod":"jobs/backup","blocker_comm":"backup"[^}]*Perl_'; do
        soon "$report" operator logs "$pod"
        grep -m1 -E "$report" /tmp/output
    done

    RUNLAG_TOKEN=$(secret runlag-api-token token)
    export RUNLAG_TOKEN
    secret runlag-api-tls 'ca\.crt' >/tmp/ca.crt
    kubectl --as operator -n runlag port-forward --address 127.0.0.1 "$pod" 17866 >/tmp/forward 2>&1 &
    forward=$!
    soon Forwarding cat /tmp/forward
    remote='--url https://127.0.0.1:17866 --ca /tmp/ca.crt --pod shop/api'
    has 'pod shop/api.* pod jobs/backup .backup..*Perl_' /opt/bin/runlag blame $remote --by function
    cat /tmp/output
    has 'shop/api.*backup' /opt/bin/runlag incidents $remote
    has token fails env RUNLAG_TOKEN=not-the-token-of-this-cluster /opt/bin/runlag blame $remote
    cat /tmp/output
    kill $forward
    lacks "$RUNLAG_TOKEN" operator logs "$pod"
}

remove_chart() {
    helm uninstall runlag --namespace runlag >/dev/null
    soon 'No resources' kubectl -n runlag get pods
    fails busybox pidof runlag
}
