# Runs the script, sends the host what it left, and powers off.
cd /out
sh -e /script </dev/null
echo $? >/out/.status

stty -F "$files_port" raw
busybox tar -czf - . >"$files_port"
# Changing a setting waits until the port has drained.
stty -F "$files_port" -raw
busybox poweroff -f
