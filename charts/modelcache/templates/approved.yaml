{{- /* A volume's claim, in CEL. That of an ephemeral volume is named after the pod. */}}
{{- $claim := "(has(it.persistentVolumeClaim) ? it.persistentVolumeClaim.claimName : object.metadata.name + '-' + it.name)" -}}
# Keeps new pods off the revisions that a ModelPolicy forbids, also while no control plane runs. The control plane
# lists each restricted model in an annotation of our StorageClass, with the subPaths that pods may still have.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: modelcache-approved
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: storage.k8s.io/v1, kind: StorageClass}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE]}
  matchConditions:
    - name: may-name-a-restricted-claim
      expression: >-
        'modelcache.dev/restrictions' in params.metadata.?annotations.orValue({})
        && object.spec.?volumes.orValue([]).exists(it,
          (has(it.persistentVolumeClaim) || has(it.ephemeral)) && {{ $claim }}.contains('.'))
  variables:
    - name: groups
      expression: params.metadata.annotations[?'modelcache.dev/read-only-groups'].orValue('').split(',')
    # Each is the model's name, or *, and then the allowed subPaths with commas between.
    - name: restrictions
      expression: >-
        params.metadata.annotations['modelcache.dev/restrictions'].split('\n')
          .filter(line, line.startsWith(request.namespace + '/')).map(line, line.split('/')[1].split('='))
    - name: waitImages
      expression: >-
        params.metadata.annotations['modelcache.dev/restrictions'].split('\nimages=')[1].trim().split(',')
    # Our container that waits for the models is left out, since it mounts the whole claim.
    - name: containers
      expression: >-
        request.operation == 'CREATE'
          ? object.spec.containers + object.spec.?initContainers.orValue([]).filter(it,
            !(it.name == 'modelcache-wait' && it.image in variables.waitImages && !has(it.command)
              && it.?args[?0].orValue('') == 'await-mounts' && !has(it.restartPolicy)
              && it.?volumeMounts.orValue([]).all(mount,
                mount.mountPath.startsWith('/modelcache/') || mount.mountPath.startsWith('/var/run/'))))
          : object.spec.?ephemeralContainers.orValue([])
            .filter(it, !oldObject.spec.?ephemeralContainers.orValue([]).exists(old, old.name == it.name))
    - name: violated
      expression: >-
        variables.restrictions.filter(restriction, object.spec.volumes.exists(it,
          (has(it.persistentVolumeClaim) || has(it.ephemeral))
          && (restriction[0] == '*' || {{ $claim }}.startsWith(restriction[0] + '.'))
          && {{ $claim }}.matches({{ include "modelcache.claimPattern" . }})
          && variables.groups.exists(group, {{ $claim }}.endsWith('.' + group))
          && ((restriction[1] == '' && request.operation == 'CREATE')
            || variables.containers.exists(container, container.?volumeMounts.orValue([]).exists(mount,
              mount.name == it.name
              && !((mount.?subPath.orValue('').split('/').filter(part, part != '' && part != '.') + ['*'])[0]
                in restriction[1].split(',')))))))
  validations:
    - reason: Forbidden
      expression: variables.violated.size() == 0
      messageExpression: >-
        'a ModelPolicy forbids what this pod would mount of ' + variables.violated[0][0] + '; '
        + (variables.violated[0][1] == '' ? '' : 'its subPath may be ' + variables.violated[0][1] + '; ')
        + 'see the condition PolicyViolated of that model, or of the members of that collection'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: modelcache-approved
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  policyName: modelcache-approved
  # Deny would refuse every pod of the cluster. The groups report a missing class instead.
  paramRef: {name: modelcache-local, parameterNotFoundAction: Allow}
  validationActions: [Deny]
