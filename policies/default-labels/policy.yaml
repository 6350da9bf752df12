apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: default-labels}
spec:
  source: {library: default-labels}
  parameters:
    labels: {environment: development}
