apiVersion: v1
kind: Service
metadata:
  name: modelcache
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  selector: {{- include "modelcache.controlPlaneSelector" . | nindent 4 }}
  ports:
    - {name: tls, port: 7071, targetPort: 7071}
    - {name: webhook, port: 443, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: modelcache-node
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelcache.labels" . | nindent 4 }}
spec:
  # A pod reaches the daemon of its own node, or none.
  internalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: modelcache
    app.kubernetes.io/component: daemon
  ports:
    - {name: tls, port: 7070, targetPort: grpc}
    {{- if (.Values.hubEndpoint).enabled }}
    # Its name tells a mesh to pass the bytes on, since a proxy would swallow the 100 Continue of a slow answer.
    - {name: tcp-hub, port: 7072, targetPort: hub}
    {{- end }}
