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
        {{- if .spareBusyWorkers }}
        # Kubernetes may remove any pod, so while a job runs, the count is at least what keeps every live worker.
        query: >-
          SELECT greatest(count(*), CASE WHEN bool_or(status = 'running')
          THEN {{ .jobsPerWorker }} * (SELECT count(*) FROM workers WHERE lease_ends_at > now()) END)
          FROM jobs WHERE status IN ('queued', 'running')
        {{- else }}
        # Running jobs count too, or an empty queue would scale every worker away.
        query: SELECT count(*) FROM jobs WHERE status IN ('queued', 'running')
        {{- end }}
        targetQueryValue: {{ .jobsPerWorker | quote }}
{{- end }}
{{- end }}
