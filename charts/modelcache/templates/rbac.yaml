{{- define "modelcache.binding" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: modelcache}
subjects:
  - {kind: ServiceAccount, name: modelcache, namespace: {{ .namespace | quote }}}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelcache
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: modelcache
  labels: {{- include "modelcache.labels" . | nindent 4 }}
rules:
  - apiGroups: [modelcache.dev]
    resources: [cachenodegroups, cachewriters, clustercachedmodels, modelpolicies]
    verbs: [get, list, watch]
  # For the finalizer.
  - apiGroups: [modelcache.dev]
    resources: [cachenodegroups]
    verbs: [patch]
  # Only the init namespace's are read, but a Role there would go if that is deleted.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  # AssignModel and UnassignModel write models, once the caller's own right to do so is checked.
  - apiGroups: [modelcache.dev]
    resources: [cachedmodels]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [modelcache.dev]
    resources: [cachenodes, compilecaches, formercaches, modelcatalogs]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [modelcache.dev]
    resources:
      - cachedmodels/status
      - cachenodegroups/status
      - cachenodes/status
      - clustercachedmodels/status
      - compilecaches/status
      - formercaches/status
      - modelpolicies/status
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # To learn which revisions are mounted.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # A pod that is held to a revision gets the one that was current when its owner was created.
  - apiGroups: [apps]
    resources: [replicasets, controllerrevisions]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [get]
  # A claim is as large as its namespace's minimum.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  # The policy in guard.yaml narrows these two to our own labels, volumes and claims.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumes, persistentvolumeclaims]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [modelcache, modelcache-compile-cache, modelcache-hub, modelcache-read-only]
    verbs: [list, watch, patch]
  # The webhook tells a model's claim from someone else's of such a name.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # For the lists that the policies in read-only.yaml and approved.yaml go by. guard.yaml narrows it to those.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    resourceNames: [modelcache-local]
    verbs: [list, watch, patch]
  # Only the Secret that a model names is read, and the CA bundle that this names. None can be listed or watched.
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [modelcache-ca]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - nonResourceURLs: [/openid/v1/jwks]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: modelcache
  labels: {{- include "modelcache.labels" . | nindent 4 }}
{{ include "modelcache.binding" (dict "kind" "ClusterRole" "namespace" .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: modelcache
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch, create, patch, delete]
  # The uninstall hook stops the control plane.
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [modelcache]
    verbs: [delete]
  # Daemons are restarted when their claim has to be replaced.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # Pins and seals.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, delete, deletecollection]
  # A right to create cannot be limited to a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [modelcache-ca]
    verbs: [update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [modelcache]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: modelcache
  namespace: {{ .Values.initNamespace.name | quote }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, patch, delete]
  # The copies of a model's keys for its writer.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, patch, delete]
  # A Job's pod on a dead node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # Why a Job may not make its pod.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
{{- range list .Release.Namespace .Values.initNamespace.name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: modelcache
  namespace: {{ . | quote }}
  labels: {{- include "modelcache.labels" $ | nindent 4 }}
{{ include "modelcache.binding" (dict "kind" "Role" "namespace" $.Release.Namespace) }}
{{- end }}
