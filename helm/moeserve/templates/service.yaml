# KubeRay's own NAME-serve-svc selects every worker, shards included, so frontends use this one.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "moeserve.component" (list . "router") | nindent 4 }}
  ports:
    - {name: router, port: {{ .Values.service.port }}, targetPort: router}
    {{- if .Values.serveProxy.enabled }}
    - {name: serve-proxy, port: {{ (include "moeserve.ports" . | fromYaml).serveProxy }}}
    {{- end }}
