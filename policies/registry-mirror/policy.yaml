apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: registry-mirror}
spec:
  source: {library: registry-mirror}
  parameters:
    mirrors:
      docker.io: registry.example.com/hub
      ghcr.io: registry.example.com/github
