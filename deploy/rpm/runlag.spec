# `cargo xtask dist` defines runlag_version, and runlag_root as a folder with the files.

# The binary keeps its symbols, by which `doctor --self-test` finds its own functions.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
# Every rpm can unpack gzip.
%global _binary_payload w6.gzdio
# The same binary gives the same package.
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: runlag
Version: %{runlag_version}
Release: 1
Summary: Scheduler latency agent that explains delays
License: (MIT OR Apache-2.0) AND %{runlag_library_licences}
Group: System/Monitoring
AutoReqProv: no
Provides: bundled(glibc) = %{runlag_glibc}

%description
runlag says why a task was waiting, and what the CPU was executing meanwhile.
It exports scheduler latency to Prometheus, keeps the evidence of long delays,
and decodes Intel PT and Arm CoreSight trace.

It needs Linux 5.10 or later with BTF.

%install
cp -a "%{runlag_root}/." "%{buildroot}"

# The scripts are in Lua, so that the package also installs where there is no shell and no systemd.
# arg[2] is the number of versions that will be installed afterwards.

%post -p <lua>
if posix.access("/usr/bin/systemctl", "x") then
    os.execute("systemd-sysusers runlag.conf")
    if tonumber(arg[2]) == 1 then
        os.execute("systemctl --no-reload --quiet preset runlag.service")
    end
    if posix.access("/run/systemd/system") then
        os.execute("systemctl daemon-reload")
    end
end

%preun -p <lua>
if tonumber(arg[2]) == 0 and posix.access("/usr/bin/systemctl", "x") then
    if posix.access("/run/systemd/system") then
        os.execute("systemctl stop runlag.service")
    end
    os.execute("systemctl --no-reload --quiet disable runlag.service")
end

%postun -p <lua>
if posix.access("/run/systemd/system") then
    os.execute("systemctl daemon-reload")
    if tonumber(arg[2]) > 0 then
        os.execute("systemctl try-restart runlag.service")
    end
end

%files
%dir /etc/runlag
%config(noreplace) /etc/runlag/runlag.toml
%config(noreplace) /etc/logrotate.d/runlag
/usr/bin/runlag
/usr/lib/systemd/system/runlag.service
/usr/lib/sysusers.d/runlag.conf
/usr/share/runlag
/usr/share/bash-completion/completions/runlag
/usr/share/fish/vendor_completions.d/runlag.fish
/usr/share/zsh/site-functions/_runlag
%doc /usr/share/man/man1/*
%doc /usr/share/doc/runlag
%license /usr/share/licenses/runlag
