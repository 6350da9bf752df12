apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: required-labels}
spec:
  source: {library: required-labels}
  parameters:
    labels:
    - key: owner
    - key: environment
      values: [development, production]
