apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: required-labels}
spec:
  source: {module: required-labels}
  parameters:
    labels:
    - key: owner
    - key: environment
      values: [development, production]
