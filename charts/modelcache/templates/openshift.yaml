{{- if .Values.openshift.enabled }}
# Like restricted-v2, except that the daemon may choose its SELinux level.
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: modelcache-daemon
  labels: {{- include "modelcache.labels" . | nindent 4 }}
users: ["system:serviceaccount:{{ .Release.Namespace }}:modelcache-daemon"]
allowHostDirVolumePlugin: false
allowHostIPC: false
allowHostNetwork: false
allowHostPID: false
allowHostPorts: false
allowPrivilegeEscalation: false
allowPrivilegedContainer: false
readOnlyRootFilesystem: true
requiredDropCapabilities: [ALL]
runAsUser: {type: MustRunAsRange}
fsGroup: {type: MustRunAs}
supplementalGroups: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
seccompProfiles: [runtime/default]
volumes: [persistentVolumeClaim, projected]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: modelcache-prepare
  namespace: {{ .Values.initNamespace.name | quote }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:privileged"}
subjects:
  - {kind: ServiceAccount, name: modelcache-prepare, namespace: {{ .Values.initNamespace.name | quote }}}
{{- end }}
