# On the CPU:  docker compose up graphferry
# On GPUs:     docker compose up graphferry-gpu
# The first start prints an API key: docker compose logs
services:
  graphferry: &service
    build: { context: ., target: cpu }
    image: graphferry:cpu
    init: true
    restart: unless-stopped
    stop_grace_period: 40s
    ports:
      - "127.0.0.1:8000:8000" # there is no TLS, so put a proxy in front before publishing it further
      - "127.0.0.1:8001:8001" # gRPC
    volumes:
      - models:/data

  graphferry-gpu:
    <<: *service
    build: .
    image: graphferry
    profiles: [gpu]
    environment:
      GRAPHFERRY_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
