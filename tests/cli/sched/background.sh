mkfifo /tmp/never /tmp/ping /tmp/pong /tmp/control /tmp/ack
exec 3<>/tmp/never 4<>/tmp/ping 5<>/tmp/pong 6<>/tmp/control 7<>/tmp/ack

# Sleeps this many times 10 ms without starting a process. A slow guest gets more time that way.
pause() {
    naps=$1
    while [ $((naps -= 1)) -ge 0 ]; do read -r -t 0.01 _ <&3 || true; done
}

# The kernel patches its code as tracepoints come and go, and QEMU can miss a patch to code that
# another CPU is running. So they are switched on once, while all is quiet.
perf stat -e 'sched:*' -o /dev/null -- sh -c 'echo >&7; read _ <&3' &
read -r _ <&7

# Runs a loop in a shell with a name of its own.
forever() {
    name=$1 body=$2
    shift 2
    "$@" sh -c "printf $name >/proc/self/comm; while :; do $body; done" &
}

spin='n=0; while [ $n -lt 150 ]; do n=$((n + 1)); done; read -t 0.02 _ <&3'
forever spinner "$spin" taskset 1
spinner=$!
forever rival "$spin" nice -n 5
forever ticker 'read -t 0.007 _ <&3' chrt -f 10
forever ping 'echo >&4; read _ <&5; read -t 0.005 _ <&3'
forever pong 'read _ <&4; echo >&5'

# Returns once perf is recording to NAME.data.
start() {
    name=$1
    shift
    perf "$@" -o "$name.data" --control fd:6,7 &
    recorder=$!
    echo ping >&6
    read -r _ <&7
}

stop() {
    kill "-$1" $recorder
    wait $recorder || true
}

steady() {
    start "$@"
    pause 35
    stop INT
}
