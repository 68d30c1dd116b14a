# OpenShift assigns users and groups itself, so none is given. This file was not tested on OpenShift or with SELinux.
openshift:
  enabled: true

controlPlane:
  podSecurityContext:
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault

daemon:
  podSecurityContext:
    runAsNonRoot: true
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
    # The kubelet relabels the cache with the daemon's level. With categories, other namespaces could not read it.
    seLinuxOptions:
      level: s0
