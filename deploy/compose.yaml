# On this machine's GPUs:
#   TOKENWAY_MODEL=Qwen/Qwen3-8B docker compose -f deploy/compose.yaml up
# In front of vLLM or SGLang servers, with TOKENWAY_UPSTREAM set as well:
#   docker compose -f deploy/compose.yaml up gateway
# In front of SGLang on this machine's GPUs:
#   export TOKENWAY_MODEL=Qwen/Qwen3-8B TOKENWAY_UPSTREAM=http://sglang:30000
#   docker compose -f deploy/compose.yaml up gateway sglang
# With the models and keys of /srv/tokenway/config.yaml, and Valkey as the store:
#   export CONFIG_DIR=/srv/tokenway TOKENWAY_STORE=valkey://valkey:6379/0
#   docker compose -f deploy/compose.yaml up gateway valkey
# Without a Valkey, the store is a file in the volume `state`. To record sessions, export
# TOKENWAY_RECORD=sessions as well.
name: tokenway

x-needs: ${TOKENWAY_MODEL:-${CONFIG_DIR:?set it, or set TOKENWAY_MODEL to a Hugging Face model name}}

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-service: &service
  <<: *confined
  # Published ports bypass the host's firewall, so opening one up is a deliberate step.
  ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
  # A folder, since a mounted file would not follow an editor that replaces it.
  volumes: ["cache:/cache", "state:/state", "${CONFIG_DIR:-no-config}:/config:ro"]
  tmpfs: ["/tmp:exec,mode=1777"] # Compiled kernels are loaded from here.
  init: true
  stop_grace_period: 135s # The drain, and time to exit.

# A name without a value is passed on only if it is set.
x-environment: &environment
  TOKENWAY_MODEL:
  TOKENWAY_CONFIG: ${CONFIG_DIR:+/config/config.yaml}
  TOKENWAY_DRAIN_TIMEOUT: "120"
  TOKENWAY_SERVED_MODEL_NAME:
  TOKENWAY_MAX_MODEL_LEN:
  TOKENWAY_API_KEY:
  TOKENWAY_STORE:
  TOKENWAY_STORE_PASSWORD:
  TOKENWAY_STORED_RESPONSES_BYTES:
  TOKENWAY_RECORD:
  TOKENWAY_RECORD_BYTES:
  TOKENWAY_RECORD_TTL:
  HF_TOKEN:

services:
  gpu:
    <<: *service
    build: {context: .., target: gpu}
    image: tokenway:0.1.0-gpu
    # Named, so that a missing GPU is an error and not a slow server on the CPU. A file's models
    # have their own engines and sizes.
    command: ${TOKENWAY_MODEL:+--engine=vllm -- --tensor-parallel-size=${GPUS:-1}}
    environment: *environment
    networks: [default, store]
    shm_size: 8gb
    deploy: &gpus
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
    networks: [default, store, replicas]

  sglang:
    <<: *confined
    profiles: [sglang]
    image: lmsysorg/sglang:v1.0.1
    user: "2000:0"
    entrypoint: [python3, -m, sglang.launch_server]
    command:
      ["--model-path=${TOKENWAY_MODEL:-}", "--tensor-parallel-size=${GPUS:-1}", --host=0.0.0.0,
       --port=30000, --incremental-streaming-output, "--api-key=${TOKENWAY_UPSTREAM_API_KEY:-}"]
    environment:
      HOME: /cache
      HF_HOME: /cache/huggingface
      HF_TOKEN:
      SGLANG_ADMIN_API_KEY: ${TOKENWAY_UPSTREAM_API_KEY:-}
      SGLANG_RETURN_ORIGINAL_LOGPROB: "1" # As vLLM has them.
    # The gateway's image gives the volume to their common user, so it must mount it first.
    volumes: ["cache:/cache"]
    depends_on: [gateway]
    tmpfs: ["/tmp:exec,mode=1777"]
    init: true
    networks: [replicas]
    shm_size: 8gb
    deploy: *gpus

  valkey:
    <<: *confined
    profiles: [valkey]
    image: valkey/valkey:9.1.0
    user: valkey
    # A write is on the disk before it is acknowledged, and nothing is evicted.
    command:
      [valkey-server, --dir, /data, --appendonly, "yes", --appendfsync, always, --save, "",
       --maxmemory-policy, noeviction, --requirepass, "${TOKENWAY_STORE_PASSWORD:-}"]
    volumes: ["valkey:/data"]
    networks: [store]

networks:
  # Only tokenway reaches Valkey, whatever else joins the project.
  store: {internal: true}
  # Also for your vLLM containers. vLLM's key does not guard all its routes, so give them this network
  # alone, and publish no port of theirs.
  replicas:

volumes:
  cache:
  no-config:
  state:
  valkey:
