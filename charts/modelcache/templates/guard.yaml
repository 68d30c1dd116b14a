{{- if .Values.rbac.guard }}
# RBAC cannot say "only our own labels" or "only our own claims". This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: modelcache
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, persistentvolumes, persistentvolumeclaims]
        operations: [CREATE, UPDATE, DELETE]
      - {apiGroups: [storage.k8s.io], apiVersions: [v1], resources: [storageclasses], operations: [UPDATE]}
  matchConditions:
    - name: control-plane
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:modelcache'
  validations:
    - message: modelcache may change only the labels under warm.modelcache.dev/ of a node
      expression: >-
        request.resource.resource != 'nodes' || (
          object.spec == oldObject.spec
          && object.metadata.?annotations == oldObject.metadata.?annotations
          && [object, oldObject].all(it, it.metadata.?labels.orValue({}).all(key,
            key.startsWith('warm.modelcache.dev/') || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key])))
    - message: modelcache may touch only volumes and claims of the storage class modelcache-local
      expression: >-
        request.resource.resource in ['nodes', 'storageclasses']
        || [object, oldObject].all(it, it == null || it.spec.?storageClassName.orValue('') == 'modelcache-local')
    - message: modelcache may change only its own annotations of its storage class
      expression: >-
        request.resource.resource != 'storageclasses'
        || [object, oldObject].all(it, it.metadata.?annotations.orValue({}).all(key,
          key in ['modelcache.dev/read-only-groups', 'modelcache.dev/restrictions']
          || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: modelcache
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  policyName: modelcache
  validationActions: [Deny]
{{- end }}
