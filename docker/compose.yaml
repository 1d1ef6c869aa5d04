# A GPU training job beside an MLflow server, at http://127.0.0.1:5000.
#   DATA=~/corpus docker compose -f docker/compose.yaml up --build
# DATA is an absolute path. Ctrl-C saves, and the same command goes on from there.
# `--profile serve` adds the run's OpenAI API on port 8000, and needs API_KEY.
# `--profile ui` adds the web page on port 8080, and needs UI_PASSWORD.
name: mindtrain

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: 1  # for more, make torchrun the entrypoint
          capabilities: [gpu]

x-volumes: &volumes
  - ${DATA:?Set DATA to a folder of text}:/data:ro
  - runs:/workspace/runs
  - cache:/home/trainer/.cache

services:
  train:
    <<: *image
    command: fit --config ${CONFIG:-rtx3090.yaml} --data /data --out-dir runs/${RUN:-first} --resume
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
    volumes: *volumes
    shm_size: 8gb  # NCCL's transport between GPUs; Docker's default is 64 MB
    stop_grace_period: 10m  # to finish the step and save; Docker's default is 10 s
    depends_on:
      mlflow:
        condition: service_healthy
    deploy: *gpu

  serve:
    <<: *image
    profiles: [serve]
    # The cache is small, since the card may be training too.
    command: >-
      serve --checkpoint runs/${RUN:-first} --follow --host 0.0.0.0
      --cache-tokens ${CACHE_TOKENS:-16384} --device ${SERVE_DEVICE:-auto}
    environment:
      MINDTRAIN_API_KEY: ${API_KEY:-}  # It refuses to start without one.
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - runs:/workspace/runs:ro
    restart: on-failure:10  # The run's folder may not be there yet.
    stop_grace_period: 130s  # Replies under way get 120.
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 1h
    deploy: *gpu

  ui:
    <<: *image
    profiles: [ui]
    # The page's runs end with this container, unsaved. Stop them on the page first.
    command: ui --host 0.0.0.0 --data-dir /data
    environment:
      MINDTRAIN_UI_PASSWORD: ${UI_PASSWORD:-}  # It refuses to start without one.
    ports:
      - 127.0.0.1:8080:8080
    volumes: *volumes
    deploy: *gpu

  mlflow:
    <<: *image
    entrypoint: mlflow
    command: >-
      server --host 0.0.0.0 --port 5000 --workers 1
      --backend-store-uri sqlite:///mlflow.db --artifacts-destination artifacts
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
    environment:
      MLFLOW_DISABLE_TELEMETRY: "true"
    ports:
      - 127.0.0.1:5000:5000  # it has no login, so only this machine may reach it
    volumes:
      - mlflow:/workspace
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      start_period: 2m

volumes:
  runs:
  cache:
  mlflow:
