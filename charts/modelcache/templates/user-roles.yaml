{{- range $role := list "view" "edit" "admin" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: modelcache-{{ $role }}
  labels:
    {{- include "modelcache.labels" $ | nindent 4 }}
    {{- if $.Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- end }}
rules:
  - apiGroups: [modelcache.dev]
    resources:
      [cachedmodels, clustercachedmodels, cachenodegroups, cachenodes, compilecaches, formercaches, modelcatalogs, modelpolicies]
    verbs: [get, list, watch]
  {{- if ne $role "view" }}
  # Never groups: whoever writes one chooses a host path and an image that runs as root.
  - apiGroups: [modelcache.dev]
    resources: [cachedmodels]
    verbs: [create, update, patch, delete, deletecollection]
  # Only the control plane writes one, since its key says who gets the archive.
  - apiGroups: [modelcache.dev]
    resources: [compilecaches]
    verbs: [delete, deletecollection]
  {{- end }}
{{- end }}
