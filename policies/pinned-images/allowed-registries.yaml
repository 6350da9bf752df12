apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: allowed-registries}
spec:
  source: {library: pinned-images}
  parameters:
    registries: [registry.example.com, docker.io/library]
    requirePin: false
