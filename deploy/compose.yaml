# A whole farm on one host. docs/deploy.md shows how to write the three secrets into deploy/.env.
name: vlmfarm

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: vlmfarm
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?see docs/deploy.md}

x-settings: &settings
  <<: *s3-credentials
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  VLMFARM_DATABASE_URL: postgresql://vlmfarm:${POSTGRES_PASSWORD:?see docs/deploy.md}@postgres:5432/vlmfarm
  VLMFARM_BROKER_URL: redis://valkey:6379/0
  VLMFARM_STORE_URL: s3://vlmfarm/farm
  VLMFARM_SOURCE_ROOTS: s3://vlmfarm/sources
  HF_TOKEN: ${HF_TOKEN:-}

x-api-image: &api-image
  image: vlmfarm-api:0.1.0
  pull_policy: never
  environment: *settings

x-after-setup: &after-setup
  migrate: {condition: service_completed_successfully}
  bucket: {condition: service_completed_successfully}
  valkey: {condition: service_healthy}

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 30

services:
  api:
    <<: *api-image
    command: [api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      VLMFARM_ADMIN_TOKEN: ${VLMFARM_ADMIN_TOKEN:?see docs/deploy.md}
      VLMFARM_STORE_PUBLIC_ENDPOINT: ${S3_PUBLIC_ENDPOINT:-http://127.0.0.1:8333}
    ports: ["${LISTEN:-127.0.0.1}:8000:8000"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
    depends_on: *after-setup
    restart: unless-stopped

  worker:
    image: vlmfarm-worker:0.1.0
    build: {context: .., dockerfile: deploy/Dockerfile, target: worker}
    pull_policy: build
    command: [worker]
    environment: *settings
    volumes: ["worker:/data"]
    stop_grace_period: 60s
    depends_on: *after-setup
    restart: unless-stopped

  migrate:
    <<: *api-image
    # Only this service builds the image. The others that use it start after this one.
    build: {context: .., dockerfile: deploy/Dockerfile, target: api}
    pull_policy: build
    command: [migrate]
    depends_on:
      postgres: {condition: service_healthy}

  bucket:
    <<: *api-image
    entrypoint: [python, -c]
    command:
      - |
        import boto3
        s3 = boto3.client("s3")
        if "vlmfarm" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="vlmfarm")
    depends_on:
      migrate: {condition: service_completed_successfully}
      seaweedfs: {condition: service_healthy}

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: vlmfarm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see docs/deploy.md}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, vlmfarm]
    restart: unless-stopped

  valkey:
    image: valkey/valkey:9
    # The database owns every job, so the broker need keep nothing.
    command: [valkey-server, --save, ""]
    healthcheck:
      <<: *health
      test: [CMD, valkey-cli, ping]
    restart: unless-stopped

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port, which asks for the keys, listens beyond the container's loopback.
    command:
      - server
      - -s3
      - -dir=/data
      - -volume.max=0
      - -ip=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.peers=none
      - -master.volumeSizeLimitMB=1024
      - -master.telemetry=false
      - -master.volumePreallocate=false
    environment: *s3-credentials
    ports: ["${LISTEN:-127.0.0.1}:8333:8333"]
    volumes: ["seaweedfs:/data"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    restart: unless-stopped

volumes:
  postgres:
  seaweedfs:
  worker:
