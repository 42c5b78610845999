# Runs the live tests: live PROGRAM [ARGUMENT]...
#
# They watch a real scheduler, so a hypervisor that stops a CPU for a moment can spoil a scene.
# A test that fails gets one more try, and the log says so.
live() {
    program=$1 log=$(mktemp)
    shift
    "$program" --ignored --test-threads 1 "$@" 2>&1 | tee "$log"
    grep -q '^test result: ok' "$log" && return
    failed=$(sed -n 's/^test \([^ ]*\) \.\.\. FAILED.*/\1/p' "$log")
    [ -n "$failed" ] && grep -q '^test result: FAILED' "$log" || return 1
    echo "SECOND TRY:" $failed
    "$program" --ignored --test-threads 1 --exact $failed
}
