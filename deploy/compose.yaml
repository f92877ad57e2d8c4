# A Ray cluster on one Docker host, with the image from deploy/Dockerfile:
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose --file deploy/compose.yaml up head front node       # on the CPU
#   docker compose --file deploy/compose.yaml up head front node-gpu   # on GPUs
# The front prints its API key at its first start.
name: graphferry-cluster

x-ray: &ray
  image: graphferry-ray
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 1gb
  networks: [cluster]
  environment:
    GRAPHFERRY_RAY: head:6379
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random secret}
    RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES: "536870912" # only large results pass through it

services:
  head:
    <<: *ray
    command: [head]
    healthcheck: &unchecked
      disable: true # the image's check is the front's

  front:
    <<: *ray
    command: [front]
    stop_grace_period: 40s
    networks: [cluster, clients]
    ports:
      - "127.0.0.1:8000:8000"
      - "127.0.0.1:8001:8001"
    volumes:
      - models:/data

  node:
    <<: *ray
    command: [node, --num-cpus, "1"]
    healthcheck: *unchecked
    deploy:
      replicas: 2

  node-gpu:
    <<: *ray
    command: [node]
    profiles: [gpu]
    healthcheck: *unchecked
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

networks:
  cluster:
    internal: true # whoever reaches Ray with its token can run anything on every node
  clients:

volumes:
  models:
