apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: pod-security-restricted}
spec:
  source: {library: pod-security}
  parameters: {level: restricted}
