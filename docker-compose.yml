# A Dask cluster on this machine, and one run on it: docker compose up --build --scale worker=4
# docs/clusters.md lists the variables.
name: dmlx

x-node: &node
  build: .
  init: true
  working_dir: /srv/data
  volumes: # a path must mean the same to every service
    - ${DMLX_DATA:-data}:/srv/data
    - ${DMLX_PIPELINES:-./pipelines}:/srv/pipelines:ro

x-healthcheck: &healthcheck
  test:
    - CMD
    - python
    - -c
    - |
      from http.client import HTTPConnection
      server = HTTPConnection("127.0.0.1", 8787, timeout=4)
      server.request("GET", "/health")
      raise SystemExit(server.getresponse().status != 200)
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 60s

services:
  scheduler:
    <<: *node
    command: dask scheduler --host 0.0.0.0 --port 8786 --dashboard-address :8787 --preload dmlx.engine.board
    healthcheck: *healthcheck
    restart: unless-stopped
    ports: # whoever reaches a scheduler can run code on it
      - 127.0.0.1:8786:8786
      - 127.0.0.1:8787:8787

  worker:
    <<: *node
    command: >-
      dask worker tcp://scheduler:8786 --dashboard-address :8787
      --nthreads ${DMLX_WORKER_THREADS:-1} --memory-limit ${DMLX_WORKER_MEMORY:-2GB}
    healthcheck: *healthcheck
    restart: unless-stopped
    deploy:
      replicas: 2
    depends_on:
      scheduler: {condition: service_healthy}

  submit:
    <<: *node
    command: >-
      dmlx submit /srv/pipelines/${DMLX_PIPELINE:-flights.yaml} --out /srv/data/runs/${DMLX_RUN:-first}
      --scheduler tcp://scheduler:8786 --wait
    depends_on:
      scheduler: {condition: service_healthy}
      worker: {condition: service_healthy}

volumes:
  data:
