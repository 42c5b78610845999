#!/bin/busybox sh
/bin/busybox mkdir -p /proc /sys /dev /tmp /run /out /sbin /usr/bin /usr/sbin
/bin/busybox --install -s
export PATH=/opt/bin:/bin:/sbin:/usr/bin:/usr/sbin RUNLAG_GUEST=1
chmod 755 /
chmod 1777 /tmp

if [ -e /debian.tar ]; then
    # Services cannot have mounts of their own while the root is the initramfs.
    mkdir /debian
    mount -t tmpfs -o mode=755 none /debian
    cd /debian
    tar -xf /debian.tar
    mkdir opt/bin out
    cp -L /opt/bin/* opt/bin
    cp /script /session .
    cat >etc/systemd/system/session.service <<END
[Unit]
Requires=multi-user.target
After=multi-user.target
[Service]
ExecStart=/bin/sh /session
Environment=PATH=$PATH files_port=$files_port
StandardOutput=tty
END
    exec switch_root . /lib/systemd/systemd --unit=session.service --show-status=no
fi

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t tracefs tracefs /sys/kernel/tracing
ip link set lo up
exec sh /session
