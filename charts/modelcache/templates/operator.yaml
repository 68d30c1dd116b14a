# `kubectl modelcache` calls the control plane as this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelcache-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: modelcache-operator
  labels: {{- include "modelcache.labels" . | nindent 4 }}
rules:
  - apiGroups: [modelcache.dev]
    resources: [cachedmodels, clustercachedmodels, cachenodegroups, cachenodes, compilecaches, formercaches, modelpolicies]
    verbs: [get, list, watch]
  # Verify, CollectGarbage and Diagnose.
  - apiGroups: [modelcache.dev]
    resources: [cachenodes]
    verbs: [maintain]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: modelcache-operator
  labels: {{- include "modelcache.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: modelcache-operator}
subjects:
  - {kind: ServiceAccount, name: modelcache-operator, namespace: {{ .Release.Namespace | quote }}}
---
# What it takes to use the plugin, for those who are not cluster admins.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: modelcache-plugin
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [modelcache-operator], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [modelcache-ca], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
---
# What it takes to push or import with the plugin. It opens a way to modelcache's pods, and grants nothing there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: modelcache-upload
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [modelcache-ca], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
