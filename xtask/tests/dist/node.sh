# A cluster of one node, with no network beyond it. Every component is the administrator.

export KUBECONFIG=/node/kubeconfig HOME=/node

# soon PATTERN COMMAND...: as `has`, with time for an emulated cluster on a busy host to get there.
soon() {
    deadline=$(($(date +%s) + 600))
    until has "$@" >/tmp/failure; do
        if [ "$(date +%s)" -gt $deadline ] || systemctl --quiet is-failed 'kube*'; then
            cat /tmp/failure
            return 1
        fi
        sleep 5
    done
}

# Off CPU 2, which is left to the pods.
component() {
    systemd-run --quiet --unit "$1" -p CPUAffinity=0-1 -p WorkingDirectory=/node "/opt/bin/$@"
}

start_node() {
    mkdir /node && cd /node
    busybox insmod /opt/bin/veth.ko
    busybox insmod /opt/bin/overlay.ko
    # With the API's service address as the node's own, no proxy is needed.
    busybox ip address add 10.0.0.1/32 dev lo
    start_control_plane
    start_runtime
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
resolvConf: ""
END
    component kubelet --config kubelet.yaml --kubeconfig $KUBECONFIG --hostname-override node-1 \
        --node-ip 10.0.0.1
    soon 'node-1 +Ready' kubectl get nodes
}

start_control_plane() {
    echo 'secret,admin,1,system:masters' >tokens.csv
    openssl ecparam -genkey -noout -name prime256v1 -out accounts.key
    cat >$KUBECONFIG <<END
{ apiVersion: v1, kind: Config, current-context: it,
  clusters: [{ name: it, cluster: { server: "https://10.0.0.1", certificate-authority: apiserver.crt } }],
  users: [{ name: it, user: { token: secret } }],
  contexts: [{ name: it, context: { cluster: it, user: it } }] }
END
    component etcd
    component kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --cert-dir . \
        --advertise-address 10.0.0.1 --service-cluster-ip-range 10.0.0.0/24 \
        --authorization-mode RBAC --token-auth-file tokens.csv \
        --kubelet-preferred-address-types InternalIP --service-account-issuer https://10.0.0.1 \
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
    soon '^ok' kubectl get --raw /readyz
    common="--kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0"
    component kube-scheduler $common
    component kube-controller-manager $common --root-ca-file apiserver.crt \
        --controllers daemonset,garbagecollector,nodelifecycle,root-ca-cert-publisher,serviceaccount
}

start_runtime() {
    mkdir -p /etc/cni/net.d
    echo '{ "cniVersion": "1.0.0", "name": "pods", "plugins": [{ "type": "ptp", "ipam":
        { "type": "host-local", "subnet": "10.1.0.0/24", "routes": [{ "dst": "0.0.0.0/0" }] } }] }' \
        >/etc/cni/net.d/pods.conflist
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.example/perl:1"
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options = { SystemdCgroup = true } }
END
    systemctl restart containerd
    import_perl
}

# The image of the workloads, and of the pods' sandboxes. Its program is in no place of the node's.
import_perl() {
    mkdir -p image/root && cd image
    cp -L --parents $(ldd /usr/bin/perl | grep -o '/[^ ]*') root
    cp /usr/bin/perl root/interpreter
    tar -cf layer.tar -C root .
    cat >config.json <<END
{ "architecture": "amd64", "os": "linux", "config": { "Entrypoint": ["/interpreter", "-e"], "Cmd": ["sleep"] },
  "rootfs": { "type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -d' ' -f1)"] } }
END
    echo '[{ "Config": "config.json", "RepoTags": ["registry.example/perl:1"], "Layers": ["layer.tar"] }]' \
        >manifest.json
    tar -c layer.tar config.json manifest.json | ctr --namespace k8s.io images import - >/dev/null
    cd ..
}
