# On this machine's GPUs:
#   TOKENWAY_MODEL=Qwen/Qwen3-8B docker compose -f deploy/compose.yaml up
# In front of vLLM servers, with TOKENWAY_UPSTREAM set as well:
#   docker compose -f deploy/compose.yaml up gateway
name: tokenway

x-service: &service
  # Published ports bypass the host's firewall, so opening one up is a deliberate step.
  ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
  volumes: ["cache:/cache"]
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"] # Compiled kernels are loaded from here.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 135s # The drain, and time to exit.

# A name without a value is passed on only if it is set.
x-environment: &environment
  TOKENWAY_MODEL: ${TOKENWAY_MODEL:?set it to a Hugging Face model name}
  TOKENWAY_DRAIN_TIMEOUT: "120"
  TOKENWAY_SERVED_MODEL_NAME:
  TOKENWAY_MAX_MODEL_LEN:
  TOKENWAY_API_KEY:
  HF_TOKEN:

services:
  gpu:
    <<: *service
    build: {context: .., target: gpu}
    image: tokenway:0.1.0-gpu
    # Named, so that a missing GPU is an error and not a slow server on the CPU.
    command: ["--engine=vllm", "--", "--tensor-parallel-size=${GPUS:-1}"]
    environment: *environment
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS:-1}
              capabilities: [gpu]

  gateway:
    <<: *service
    profiles: [gateway]
    build: {context: .., target: gateway}
    image: tokenway:0.1.0-gateway
    command: ["--engine=remote"]
    environment:
      <<: *environment
      TOKENWAY_UPSTREAM:
      TOKENWAY_UPSTREAM_API_KEY:

volumes:
  cache:
