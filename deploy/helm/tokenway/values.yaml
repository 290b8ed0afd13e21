# A Hugging Face model name, or a folder under /cache on cache.existingClaim. Give this or models.
model: ""
# These go to both tokenway and the engine, which must agree on them.
servedModelName: ""
revision: ""
maxModelLen: null
trustRemoteCode: false

# Many models behind one set of gateways, in place of the five values above. Each is an entry of
# `models` in tokenway's configuration file, and gets replicas unless it has an `upstream`.
models: []
#  - model: Qwen/Qwen3-8B
#    served_model_name: [coder, "claude-*"]
#    lora_modules: {sql: /cache/adapters/sql}
#    name: coder                      # Names its pods. The last part of `model` by default.
#    gpu: {replicas: 2}               # Goes over the values under gpu.
#    vllmArgs: [--max-lora-rank, 64]  # Goes after vllmArgs.
#  - model: openai/gpt-oss-20b
#    upstream: [http://vllm.research.svc:8000]
#    upstreamKeyName: research        # Sends secret.upstreamKeys.research.

# Named keys, as the entries of `keys` in that file. Each one's value is secret.keys.NAME.
keys: []
#  - {name: ops, admin: true}
#  - {name: web, models: [coder], requests_per_minute: 600, tokens_per_day: 50000000}

# More flags for `tokenway serve`, for vLLM, and for SGLang.
args: []
vllmArgs: []
sglangArgs: []
# More variables for every container, in Kubernetes' own form.
env: []

image:
  # No image is published: build the Dockerfile and push it to a registry of yours.
  repository: tokenway
  # -gpu or -gateway is appended. The chart's appVersion by default.
  tag: ""
  vllm: vllm/vllm-openai:v0.36.0
  sglang: lmsysorg/sglang:v1.0.1
  pullSecrets: []

# The pods that hold the model: tokenway with vLLM in its process, or an engine alone behind gateways.
gpu:
  # vllm, or behind gateways also sglang.
  engine: vllm
  # Without gateways, more than one needs a Valkey, as do autoscaling and a maxSurge.
  replicas: 1
  # GPUs in each pod. Unless vllmArgs gives a tensor-parallel size, that is this count over the
  # data-, pipeline- and prefill-context-parallel sizes.
  count: 1
  sharedMemory: 8Gi
  resources:
    requests: {cpu: "4", memory: 16Gi}
  # A surge pod would wait for ever in a cluster without a spare GPU.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  autoscaling:
    enabled: false
    maxReplicas: 4
    # Needs an adapter that serves Prometheus metrics through the custom metrics API. On SGLang,
    # this metric stands for sglang:num_running_reqs.
    metrics:
      - type: Pods
        pods:
          metric: {name: "vllm:num_requests_running"}
          target: {type: AverageValue, averageValue: "64"}
    behavior:
      scaleDown: {stabilizationWindowSeconds: 900} # A pod takes minutes to come back.
  runtimeClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

gateway:
  # true puts CPU-only gateways in front of stock replicas, as models always does.
  enabled: false
  # 2 with a Valkey, and 1 without. More than one needs a Valkey, as does autoscaling.
  replicas: null
  resources:
    requests: {cpu: "1", memory: 1Gi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  autoscaling:
    enabled: false
    maxReplicas: 8
    metrics:
      - type: Resource
        resource:
          name: cpu
          target: {type: Utilization, averageUtilization: 60}
  nodeSelector: {}
  affinity: {}
  tolerations: []

# Records agents' tokens for training.
record:
  # off, sessions (the requests under /sessions/ID/v1) or all.
  mode: "off"
  # The size of all sessions. By default, what fits in state.storage or valkey.storage.
  bytes: null
  # Seconds for which a session is kept after its last call or change. By default, a named one stays.
  ttl: null

# Without a Valkey, a single pod keeps sessions, stored responses and usage in a SQLite file here.
state:
  # The size of its PersistentVolumeClaim, which `helm uninstall` keeps. Stored responses may take
  # 16% of it, and sessions 64%. If this is empty, they are lost with the pod.
  storage: 50Gi
  # SQLite needs a disk, and not a network file system.
  storageClassName: ""
  # A claim of yours, of the size above.
  existingClaim: ""

# The store that several gateways, or several GPU pods without gateways, must share.
valkey:
  # true runs one in this release.
  enabled: false
  # Or the address of yours, as valkey://[USER@]HOST:PORT/DB. Its password is secret.valkeyPassword.
  url: ""
  image: valkey/valkey:9.1.0
  # The size of its PersistentVolumeClaim, which `helm uninstall` keeps. Sessions may take a quarter
  # of it, up to 1 GiB. If this is empty, all is lost with the pod.
  storage: 1Gi
  storageClassName: ""
  # It holds all its data in memory, so raise this with storage.
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  nodeSelector: {}
  affinity: {}
  tolerations: []

# In seconds.
timing:
  # To download and load the model.
  startup: 1800
  # For which a replica's engine may neither answer nor load weights before it is restarted.
  hang: 300
  # A stopping pod serves on until traffic has moved, since a draining one refuses new requests.
  preStop: 10
  # The same for a vLLM replica, which gateways find through cached DNS answers.
  replicaPreStop: 40
  # For running requests to finish after that.
  drain: 120

cache:
  # A PersistentVolumeClaim for weights and compiled kernels; ReadWriteMany if pods span nodes.
  # Without one, each new pod downloads the model to its node's disk.
  existingClaim: ""

secret:
  # A Secret of yours, in place of the values below. Its keys: api-keys (one a line), hf-token
  # (optional), upstream-key (with gateways), metrics-key (one of api-keys; with a ServiceMonitor),
  # key-NAME, upstream-key-NAME and valkey-password.
  existing: ""
  # false if it has named keys alone.
  existingHasApiKeys: true
  # Keys without names or quotas. With no key of either kind, whoever reaches the Service is served.
  apiKeys: []
  # The values of the named keys, as NAME: KEY.
  keys: {}
  hfToken: ""
  # What gateways send to replicas. Generated on install if empty.
  upstreamKey: ""
  # What they send to the upstreams of models, as NAME: KEY.
  upstreamKeys: {}
  # With valkey.enabled, generated on install if empty.
  valkeyPassword: ""

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# vLLM's key does not guard all its routes, so only the gateways and these may reach the replicas.
networkPolicy:
  enabled: true
  # With serviceMonitor.enabled, the Prometheus in this namespace may too.
  prometheusNamespace: monitoring
  # Others that may call vLLM's port, as entries of a NetworkPolicy's `from`.
  peers: []
  #  - podSelector: {matchLabels: {app: trainer}}
  # Those that may reach every port, such as a model's nodes outside this chart.
  enginePeers: []

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  # The admin among keys to scrape with: by default the first. Without keys, metrics-key is used.
  keyName: ""
  labels: {}

# Alerts on a full store and on one that is down. Needs the Prometheus Operator, and serviceMonitor.
prometheusRule:
  enabled: false
  labels: {}
