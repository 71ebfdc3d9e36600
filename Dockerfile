# One image for Airflow's components and for the serving API.
FROM python:3.11.13-slim-bookworm

# LightGBM needs OpenMP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=target=/project \
    pip install --no-cache-dir --constraint /project/requirements.txt "/project[cluster,neural]"

RUN useradd --create-home --uid 50000 airflow
USER airflow
WORKDIR /home/airflow
ENV AIRFLOW_HOME=/home/airflow
RUN watchnext init
