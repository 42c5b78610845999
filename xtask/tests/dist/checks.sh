# What the guests' scripts check with.

# has PATTERN COMMAND...: the command succeeds, and prints a match.
has() {
    pattern=$1
    shift
    "$@" >/tmp/output 2>&1 && grep -qE -- "$pattern" /tmp/output && return
    echo "FAILED: $* gave no $pattern:"
    head -50 /tmp/output
    return 1
}

fails() { ! "$@"; }
