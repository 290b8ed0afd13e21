# A Hugging Face model name, or a folder under /cache on cache.existingClaim. Required.
model: ""
# These go to both tokenway and vLLM, which must agree on them.
servedModelName: ""
revision: ""
maxModelLen: null
trustRemoteCode: false

# More flags for `tokenway serve`, and for vLLM.
args: []
vllmArgs: []
# More variables for every container, in Kubernetes' own form.
env: []

image:
  # No image is published: build the Dockerfile and push it to a registry of yours.
  repository: tokenway
  # -gpu or -gateway is appended. The chart's appVersion by default.
  tag: ""
  vllm: vllm/vllm-openai:v0.35.0
  pullSecrets: []

# The pods that hold the model: tokenway with vLLM in its process, or vLLM alone behind gateways.
gpu:
  replicas: 1
  # GPUs in each pod, used as the tensor-parallel size unless vllmArgs gives one.
  count: 1
  sharedMemory: 8Gi
  resources:
    requests: {cpu: "4", memory: 16Gi}
  # A surge pod would wait for ever in a cluster without a spare GPU.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  autoscaling:
    enabled: false
    maxReplicas: 4
    # Needs an adapter that serves Prometheus metrics through the custom metrics API.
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
  # true puts CPU-only gateways in front of stock vLLM replicas.
  enabled: false
  replicas: 2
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

# In seconds.
timing:
  # To download and load the model.
  startup: 1800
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
  # (optional), upstream-key (with gateways), metrics-key (one of api-keys; with a ServiceMonitor).
  existing: ""
  # Without any, whoever can reach the Service is served.
  apiKeys: []
  hfToken: ""
  # What gateways send to replicas. Generated on install if empty.
  upstreamKey: ""

service:
  type: ClusterIP
  port: 8000
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
