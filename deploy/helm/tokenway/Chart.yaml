apiVersion: v2
name: tokenway
description: An OpenAI-compatible gateway that builds exact token ids and leaves generation to vLLM.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # For the sleep action in preStop.
