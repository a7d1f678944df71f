apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "vlmfarm.name" . }}-migrate
  labels: {{- include "vlmfarm.labels" (list . "migrate") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "vlmfarm.labels" (list . "migrate") | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "vlmfarm.pod" (list . .Values.api) | nindent 6 }}
      containers:
        - name: migrate
          args: [migrate]
          {{- include "vlmfarm.container" (list . "api") | nindent 10 }}
