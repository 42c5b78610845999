# Starts each script that runs live tests in a guest.

# With two idle probes on each tracepoint, attaching patches no code that another CPU is running,
# which QEMU does not always get right.
for name in a b; do
    instance=/sys/kernel/tracing/instances/$name
    mkdir $instance
    echo 0 >$instance/tracing_on
    echo sched_switch sched_waking sched_migrate_task >$instance/set_event
done

mkdir /v1 /v2
mount -t cgroup2 none /v2

run() {
    /opt/bin/live-* --skip host_only "$@"
    # The agent that tests share outlives them.
    killall -q runlag || true
}
