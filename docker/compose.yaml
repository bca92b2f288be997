# GANGLINE_TOKEN=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up --build
name: gangline

services:
  coordinator:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      GANGLINE_TOKEN: ${GANGLINE_TOKEN:?set GANGLINE_TOKEN to any secret}
    ports:
      - 127.0.0.1:29470:29470 # the status page

  worker:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [python, /opt/gangline/worker.py]
    deploy:
      replicas: ${WORKERS:-4}
    environment:
      GANGLINE_ADDRESS: coordinator:29470
      GANGLINE_SIZE: ${WORKERS:-4}
      GANGLINE_TOKEN: ${GANGLINE_TOKEN:?set GANGLINE_TOKEN to any secret}
    healthcheck:
      disable: true # the image's check is the coordinator's
    depends_on:
      coordinator:
        condition: service_healthy
