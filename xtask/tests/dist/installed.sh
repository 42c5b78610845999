# The steps of installed.rs. They run as root in a Debian guest, and any failure ends the script.

trap '[ $? = 0 ] || journalctl --no-pager --unit runlag' EXIT

as_member() { setpriv --reuid 2000 --regid 2000 --groups runlag "$@"; }
as_outsider() { setpriv --reuid 2001 --regid 2001 --clear-groups "$@"; }
# On a terminal it would draw its progress.
dpkg() { command dpkg "$@" >/tmp/output; }
agent_pid() { systemctl show --value --property MainPID runlag; }
holds() { has "^CapPrm:.0*$1\$" cat "/proc/$(agent_pid)/status"; }

install_package() {
    has '^3$' cat /proc/sys/kernel/perf_event_paranoid
    dpkg --install "$1"
    has '^enabled$' systemctl is-enabled runlag
    has '^active$' systemctl is-active runlag
    has '^runlag$' stat --format %U "/proc/$(agent_pid)"
}

# Another user's hog keeps a task called $1 waiting for a second.
stall() {
    taskset 2 chrt 1 perl -e '$0 = shift; select undef, undef, undef, 0.002 while 1' "$1" &
    victim=$!
    until grep -qx "$1" /proc/$victim/comm; do sleep 0.1; done
    taskset 2 chrt 5 setpriv --reuid nobody perl -e \
        '$0 = "hog"; $end = (times)[0] + 1; do { $n++ for 1 .. 20000 } until (times)[0] > $end; sleep 3'
    kill $victim
}

use_it() {
    holds 1c400080004
    stall victim
    for user in env as_member; do
        has '"comm":"runlag' $user runlag tail --json --duration 1s
        has '^victim.* waited .* for hog.* which was running' $user runlag explain --comm victim
        cat /tmp/output
        has Perl_ $user runlag explain --comm victim
        has '^ok +agent_tier +stacks' $user runlag doctor
    done
    has 'join the socket.s group' fails as_outsider runlag tail --duration 1s
    has 'Permission denied' fails as_member ls /var/lib/runlag
    has '^runlag_sched_delay_seconds_count [1-9]' busybox wget -qO- http://127.0.0.1:17865/metrics
    # The sandbox leaves the kernel's names in sight.
    has ' vfs_read$' nsenter --mount --target "$(agent_pid)" grep -m1 ' vfs_read$' /proc/kallsyms
    lacks 'warning|error' journalctl --unit runlag
    systemd-analyze security --threshold 30 runlag >/tmp/rating
    tail -1 /tmp/rating
}

restart_it() {
    systemctl restart runlag
    has '^victim.* for hog' as_member runlag explain --comm victim

    crashed=$(agent_pid)
    kill -KILL "$crashed"
    until [ "$(agent_pid)" != "$crashed" ] && systemctl --quiet is-active runlag; do sleep 1; done
    has victim as_member runlag incidents

    cp /etc/runlag/runlag.toml /tmp
    echo 'max-seires = 900' >>/etc/runlag/runlag.toml
    fails systemctl restart runlag
    journalctl --sync
    has 'did you mean max-series' journalctl --unit runlag
    cp /tmp/runlag.toml /etc/runlag
}

choose_tier() {
    mkdir -p /etc/systemd/system/runlag.service.d
    ln -sf "/usr/share/runlag/tiers/$1.conf" /etc/systemd/system/runlag.service.d/tier.conf
    systemctl daemon-reload
    systemctl restart runlag
    has "^ok +agent_tier +$1" as_member runlag doctor
    systemd-analyze security --threshold 30 runlag >/tmp/rating
    echo "$1 $(tail -1 /tmp/rating)"
}

change_tiers() {
    choose_tier metrics
    holds c000000000
    stall second
    has '^second.* waited .* for hog' as_member runlag explain --comm second
    lacks Perl_ as_member runlag explain --comm second

    busybox insmod /opt/bin/replay_pmu.ko model=pt
    choose_tier trace
    holds 1c400284004
    taskset 2 workload 2100 5000 3 >/dev/null &
    has compute as_member runlag tail --calls --function compute --duration 5s
    kill $!
}

report_it() {
    cp /etc/runlag/runlag.toml /tmp
    sed -i 's/^#report-log/report-log/' /etc/runlag/runlag.toml
    systemctl restart runlag
    stall logged
    mv /var/log/runlag/reports.jsonl /var/log/runlag/reports.jsonl.1
    stall rotated
    sed -i 's/^report-log.*/report-log = "-"/' /etc/runlag/runlag.toml
    systemctl restart runlag
    has '^."kind":"incident".*"comm":"logged".*"comm":"hog".*Perl_' as_member cat /var/log/runlag/reports.jsonl.1
    has '^."kind":"incident".*"comm":"rotated"' as_member cat /var/log/runlag/reports.jsonl
    has 'Permission denied' fails as_outsider cat /var/log/runlag/reports.jsonl
    stall journalled
    cp /tmp/runlag.toml /etc/runlag
    systemctl restart runlag
    journalctl --sync
    has '^."kind":"incident".*"comm":"journalled"' journalctl --unit runlag --output cat
    has '^."kind":"blame".*"blocker_comm":"hog"' journalctl --unit runlag --output cat
}

upgrade_it() {
    echo 'listen = "127.0.0.1:9999"' >>/etc/runlag/runlag.toml
    dpkg --install /opt/bin/next.deb
    has ok busybox wget -qO- http://127.0.0.1:9999/readyz
    has '^victim.* for hog' as_member runlag explain --comm victim

    systemctl disable --now runlag
    dpkg --install /opt/bin/next.deb
    has '^disabled$' fails systemctl is-enabled runlag
    has '^inactive$' fails systemctl is-active runlag
    systemctl enable --now runlag
}

remove_it() {
    running=$(agent_pid)
    dpkg --remove runlag
    [ ! -e "/proc/$running" ]
    [ -e /etc/runlag/runlag.toml ]
    [ -e /var/lib/runlag/incidents ]
    dpkg --install /opt/bin/next.deb
    has victim as_member runlag incidents

    dpkg --purge runlag
    find /etc /usr /var /run -name '*runlag*' -not -path '/run/systemd/*' >/tmp/left
    diff /dev/null /tmp/left
}
