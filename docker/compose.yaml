# docker compose --file docker/compose.yaml run --rm megaplug train +experiment=gateskip
name: megaplug

services:
  megaplug:
    image: megaplug
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        UID: ${MEGAPLUG_UID:-1000}
    command: [train, +experiment=gateskip]
    init: true
    shm_size: 8gb  # NCCL's ranks talk through it
    stop_grace_period: 3m  # a stopped run saves a checkpoint first
    environment:
      - HF_TOKEN
      - WANDB_API_KEY
    volumes:
      - ${PWD}:/work
      - downloads:/home/megaplug/.cache  # models, datasets and tokens
      - compiled:/home/megaplug/.compiled
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  downloads:
  compiled:
