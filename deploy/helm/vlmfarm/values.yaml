# A Secret that you make before installing. Each key becomes an environment variable.
# Needed: VLMFARM_DATABASE_URL, VLMFARM_BROKER_URL, VLMFARM_STORE_URL, VLMFARM_ADMIN_TOKEN.
# Optional: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, HF_TOKEN.
existingSecret: vlmfarm

# The folders and s3:// prefixes that jobs may read.
sourceRoots: []
# Any other settings, such as AWS_ENDPOINT_URL or VLMFARM_MAX_ATTEMPTS.
env: {}

image:
  # Where you pushed vlmfarm-api and vlmfarm-worker.
  registry: ""
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# An existing service account, for S3 access without keys.
serviceAccountName: ""

# Mounted in the API and the workers, for source roots that are folders.
extraVolumes: []
extraVolumeMounts: []

api:
  replicas: 2
  service:
    type: ClusterIP
    port: 8000
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  replicas: 2
  # The time that a stopping worker has to hand its jobs back.
  drainSeconds: 120
  # Scratch space and caches. The cache is held to cacheLimit; the rest is for running jobs.
  scratchSize: 300Gi
  cacheLimit: 100GB
  # With whole CPUs and requests equal to limits, the kubelet's static CPU policy gives the pod cores of its own.
  resources:
    requests: {cpu: "16", memory: 64Gi}
    limits: {cpu: "16", memory: 64Gi}
  podAnnotations: {}
  nodeSelector:
    kubernetes.io/arch: amd64
  tolerations: []
  affinity: {}
  # Needs KEDA. It counts queued and running jobs in the database.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    jobsPerWorker: 1
    # Remove no worker while any job runs. Otherwise a removed worker hands its job back, to resume on another.
    spareBusyWorkers: true
    scaleDownAfterSeconds: 900
