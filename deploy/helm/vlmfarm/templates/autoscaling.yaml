{{- with .Values.worker.autoscaling }}
{{- if .enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "vlmfarm.name" $ }}-worker
  labels: {{- include "vlmfarm.labels" (list $ "worker") | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "vlmfarm.name" $ }}-worker
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  cooldownPeriod: {{ .scaleDownAfterSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ .scaleDownAfterSeconds }}}
  triggers:
    - type: postgresql
      metadata:
        connectionFromEnv: VLMFARM_DATABASE_URL
        # Running jobs count too, or an empty queue would scale busy workers away.
        query: SELECT count(*) FROM jobs WHERE status IN ('queued', 'running')
        targetQueryValue: {{ .jobsPerWorker | quote }}
{{- end }}
{{- end }}
