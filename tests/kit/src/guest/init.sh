#!/bin/busybox sh
/bin/busybox mkdir -p /proc /sys /dev /tmp /run /out /sbin /usr/bin /usr/sbin
/bin/busybox --install -s
export PATH=/opt/bin:/bin:/sbin:/usr/bin:/usr/sbin RUNLAG_GUEST=1
chmod 755 /
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t tracefs tracefs /sys/kernel/tracing
ip link set lo up

cd /out
sh -e /script </dev/null
echo $? >/out/.status

stty -F "$files_port" raw
tar -czf - . >"$files_port"
# Changing a setting waits until the port has drained.
stty -F "$files_port" -raw
poweroff -f
