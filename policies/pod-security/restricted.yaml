apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: pod-security-restricted}
spec:
  source: {module: pod-security}
  parameters: {level: restricted}
