# Airflow with two Celery workers, the registry, an object store and the serving API. See docs/deployment.md.
name: watchnext

x-watchnext-variables: &watchnext-variables
  WATCHNEXT_CONFIG: &settings /home/airflow/dags/watchnext_feeds/default.toml
  WATCHNEXT_DATABASE_URL: postgresql://watchnext:${REGISTRY_PASSWORD:?run make .env}@postgres:5432/watchnext
  WATCHNEXT_ARTIFACTS_URL: s3://watchnext/artifacts
  AWS_ENDPOINT_URL: http://store:8333
  AWS_ACCESS_KEY_ID: watchnext
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:?run make .env}
  AWS_EC2_METADATA_DISABLED: "true"

x-airflow-variables: &airflow-variables
  <<: *watchnext-variables
  AIRFLOW__API__SECRET_KEY: ${API_SECRET:?run make .env}
  AIRFLOW__API_AUTH__JWT_SECRET: ${JWT_SECRET:?run make .env}
  AIRFLOW__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
  AIRFLOW__CELERY__WORKER_CONCURRENCY: "2" # each step uses every core that it finds
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
  AIRFLOW__CORE__EXECUTOR: CeleryExecutor
  AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?run make .env}
  AIRFLOW__CORE__HOSTNAME_CALLABLE: airflow.utils.net.get_host_ip_address # where the UI fetches a task's log
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:${AIRFLOW_DB_PASSWORD:?run make .env}@postgres:5432/airflow

x-settings-volume: &settings-volume
  type: bind
  source: ${CONFIG:-/dev/null} # an empty file leaves every setting at its default
  target: *settings
  read_only: true
  bind: { create_host_path: false }

x-checked: &checked
  interval: 20s
  timeout: 20s
  retries: 5
  start_period: 2m

x-app: &app
  build: .
  init: true
  restart: unless-stopped
  environment: *airflow-variables
  volumes: [*settings-volume]
  depends_on:
    migrate: { condition: service_completed_successfully }

services:
  postgres:
    image: postgres:15.14-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    configs: [{ source: databases, target: /docker-entrypoint-initdb.d/databases.sql }]
    volumes: [postgres:/var/lib/postgresql/data]
    # Over TCP, since the server that runs the script above listens only on a socket.
    healthcheck: { <<: *checked, test: [CMD, pg_isready, --host, 127.0.0.1] }

  redis:
    image: redis:7.2.10-bookworm
    restart: unless-stopped
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?run make .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    healthcheck: { <<: *checked, test: [CMD-SHELL, redis-cli ping | grep -q PONG] }

  store:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed]
    # Only the S3 gateway asks for a key, so the rest stays on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: watchnext
      AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:?run make .env}
    volumes: [store:/data]
    healthcheck: { <<: *checked, test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"] }

  migrate:
    <<: *app
    restart: "no"
    command:
      - sh
      - -ec
      - |
        airflow db migrate
        watchnext db upgrade
        python -c 'import s3fs; s3fs.S3FileSystem().makedirs("watchnext", exist_ok=True)'
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }
      store: { condition: service_healthy }

  api-server:
    <<: *app
    command:
      - sh
      - -ec
      - |
        echo "{\"admin\": \"$$ADMIN_PASSWORD\"}" > "$$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"
        exec airflow api-server
    environment:
      <<: *airflow-variables
      ADMIN_PASSWORD: ${ADMIN_PASSWORD:?run make .env}
      AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /home/airflow/passwords.json
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/api/v2/monitor/health')"]

  dag-processor:
    <<: *app
    command: [airflow, dag-processor]
    healthcheck: { <<: *checked, test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local] }

  scheduler:
    <<: *app
    command: [airflow, scheduler, --skip-serve-logs]
    healthcheck: { <<: *checked, test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local] }

  worker:
    <<: *app
    command: [python, -m, watchnext.orchestration.preloaded, celery, worker]
    deploy: { replicas: 2 }
    environment:
      <<: *airflow-variables
      WATCHNEXT_SOURCE: /source
    volumes:
      - *settings-volume
      - type: bind
        source: ${SOURCE:?add SOURCE=FOLDER to .env}
        target: /source
        read_only: true
        bind: { create_host_path: false }
    depends_on:
      api-server: { condition: service_healthy }
    healthcheck:
      <<: *checked
      test:
        - CMD-SHELL
        - celery --broker "$$AIRFLOW__CELERY__BROKER_URL" inspect ping --timeout 10 --destination "celery@$$(hostname)"

  serve:
    <<: *app
    command: [watchnext, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *watchnext-variables
      WATCHNEXT_SERVE_TOKEN: ${SERVE_TOKEN:?run make .env}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *checked
      # Not /health, which answers 503 until the first lists are live.
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/openapi.json')"]

configs:
  databases:
    content: |
      CREATE ROLE airflow LOGIN PASSWORD '${AIRFLOW_DB_PASSWORD:?run make .env}';
      CREATE DATABASE airflow OWNER airflow;
      CREATE ROLE watchnext LOGIN PASSWORD '${REGISTRY_PASSWORD:?run make .env}';
      CREATE DATABASE watchnext OWNER watchnext;

volumes:
  postgres:
  store:
