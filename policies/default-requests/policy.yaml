apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: default-requests}
spec:
  source: {library: default-requests}
  parameters:
    requests: {cpu: 50m, memory: 64Mi}
