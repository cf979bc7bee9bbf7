apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels:
    {{- include "moeserve.component" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "moeserve.pod" (list . (pick .Values.router "nodeSelector" "tolerations")) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "moeserve.image" (list . .Values.image) | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/check.py" | nindent 10 }}
      env:
        - {name: MOESERVE_ADDRESS, value: {{ include "moeserve.address" . | quote }}}
        {{- include "moeserve.clientEnv" . | nindent 8 }}
      resources:
        requests: {cpu: 250m, memory: 1Gi}
        limits: {memory: 4Gi}
      securityContext: {{ toJson .Values.securityContext }}
      volumeMounts:
        - {name: tls, mountPath: /etc/moeserve, readOnly: true}
  volumes:
    - {{ include "moeserve.caVolume" . | indent 6 | trim }}
