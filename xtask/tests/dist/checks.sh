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

# lacks PATTERN COMMAND...: the command succeeds and prints something, but no match.
lacks() {
    unwanted=$1
    shift
    has . "$@" || return 1
    grep -E -- "$unwanted" /tmp/output || return 0
    echo "FAILED: $* gave $unwanted"
    return 1
}

fails() { ! "$@"; }
