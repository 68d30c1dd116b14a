{{- range $name, $spec := .Values.nodeGroups }}
{{- if not (kindIs "map" $spec) }}
{{- fail (printf "nodeGroups.%s is empty; write {} for a group with the defaults, or remove the key" $name) }}
{{- end }}
{{- if and (hasKey $spec "nodeSelector") (hasKey $spec "nodeAffinity") }}
{{- fail (printf "nodeGroups.%s has both nodeSelector and nodeAffinity; give one" $name) }}
{{- end }}
---
apiVersion: modelcache.dev/v1alpha1
kind: CacheNodeGroup
metadata:
  name: {{ $name | quote }}
  labels: {{- include "modelcache.labels" $ | nindent 4 }}
  annotations:
    # Argo CD deletes the last wave first, so the control plane is still there for the finalizer.
    argocd.argoproj.io/sync-wave: "1"
{{- /* Only what was given. A field that Helm owns, once changed by hand, fails the next upgrade. */}}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
