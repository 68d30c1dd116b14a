# shellcheck shell=bash
# One node of the lab: containerd, a kubelet and kube-proxy.

# A kubelet tunes the kernel and manages cgroups. This one sees fakes and a read-only view, so the machine is untouched.
shield_machine() {
  local setting fake
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    fake=$(mktemp -p /run)
    echo "${setting#*=}" >"$fake"
    mount --bind "$fake" "/proc/sys/${setting%=*}"
  done
  mount --move "$LAB/cgroup" /sys/fs/cgroup
  findmnt -rn -R -o TARGET /sys/fs/cgroup | sort -u | xargs -n1 mount -o remount,bind,ro
}

configure_node() {
  mkdir -p cni
  cat >cni/10-lab.conflist <<END
{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "ptp", "ipam":
  {"type": "host-local", "dataDir": "/run/ipam", "subnet": "$(pod_net "$1")", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  printf '#!/bin/sh\nexec %s --rootless=true "$@"\n' "$(command -v runc)" >runc
  chmod +x runc
  cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab.local/busybox:1"
  disable_cgroup = true
  disable_apparmor = true
  restrict_oom_score_adj = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni" }
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    options = { BinaryName = "$PWD/runc" }
END
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}, x509: {clientCAFile: $LAB/pki/ca.crt}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
clusterDNS: [$HEAD_IP]
clusterDomain: cluster.local
resolvConf: ""
failSwapOn: false
oomScoreAdj: 0
evictionHard: {nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
nodeLeaseDurationSeconds: 20
volumePluginDir: /var/lib/kubelet/flex
featureGates: {KubeletInUserNamespace: true}
END
}

run_node() {
  local path
  cd "$LAB/$1" || exit
  hostname "$1"
  mount -t tmpfs tmpfs /run
  shield_machine
  for path in /var/lib/kubelet /var/lib/cni /var/log /srv; do
    mkdir -p "disk$path" "$path"
    mount --bind "disk$path" "$path"
  done
  mount --make-rshared /
  configure_node "$1"

  containerd --config containerd.toml >containerd.log 2>&1 &
  await containerd ctr version
  for path in "$LAB"/images/*.tar; do ctr -n k8s.io images import "$path" >/dev/null; done
  kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "$(node_ip "$1")" \
    --hostname-override "$(node_name "$1")" --node-labels "kubernetes.io/hostname=$1" >kubelet.log 2>&1 &
  # The zeros keep it from tuning the real machine.
  kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override "$(node_name "$1")" --proxy-mode nftables \
    --cluster-cidr 10.78.0.0/16 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
    --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 0 >kube-proxy.log 2>&1 &
  touch booted
  wait
}
