apiVersion: v2
name: vlmfarm
description: A compression farm for vision-language models. Bring PostgreSQL, Redis or Valkey, and an S3 bucket.
type: application
version: 0.1.0
appVersion: "0.1.0"
