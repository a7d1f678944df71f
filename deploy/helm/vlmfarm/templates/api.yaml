apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "vlmfarm.name" . }}-api
  labels: {{- include "vlmfarm.labels" (list . "api") | nindent 4 }}
spec:
  replicas: {{ .Values.api.replicas }}
  selector:
    matchLabels: {{- include "vlmfarm.selector" (list . "api") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vlmfarm.labels" (list . "api") | nindent 8 }}
      annotations: {{ toJson .Values.api.podAnnotations }}
    spec:
      {{- include "vlmfarm.pod" (list . .Values.api) | nindent 6 }}
      containers:
        - name: api
          args: [api, --host, 0.0.0.0, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          {{- include "vlmfarm.container" (list . "api") | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "vlmfarm.name" . }}-api
  labels: {{- include "vlmfarm.labels" (list . "api") | nindent 4 }}
spec:
  type: {{ .Values.api.service.type }}
  selector: {{- include "vlmfarm.selector" (list . "api") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.api.service.port }}, targetPort: http}
