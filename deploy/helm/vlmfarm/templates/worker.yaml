apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "vlmfarm.name" . }}-worker
  labels: {{- include "vlmfarm.labels" (list . "worker") | nindent 4 }}
spec:
  {{- if not .Values.worker.autoscaling.enabled }}
  replicas: {{ .Values.worker.replicas }}
  {{- end }}
  strategy:
    # A worker fills most of a node, so there may be no room for an extra one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  selector:
    matchLabels: {{- include "vlmfarm.selector" (list . "worker") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "vlmfarm.labels" (list . "worker") | nindent 8 }}
      annotations: {{ toJson .Values.worker.podAnnotations }}
    spec:
      terminationGracePeriodSeconds: {{ .Values.worker.drainSeconds }}
      {{- include "vlmfarm.pod" (list . .Values.worker) | nindent 6 }}
      containers:
        - name: worker
          args: [worker]
          {{- include "vlmfarm.container" (list . "worker") | nindent 10 }}
            - name: VLMFARM_CACHE_LIMIT
              value: {{ .Values.worker.cacheLimit | quote }}
            {{- with .Values.worker.scratchSize }}
            # The volume shows the whole node's free space, and the pod is evicted when it uses more than its limit.
            - name: VLMFARM_WORKER_DISK
              value: {{ regexReplaceAll "([KMGT]i?)$" (toString .) "${1}B" | quote }}
            {{- end }}
            - name: VLMFARM_WORKER_MEMORY
              valueFrom:
                resourceFieldRef: {resource: limits.memory}
