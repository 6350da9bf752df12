apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: no-exec}
spec:
  source: {library: no-exec}
  parameters: {allowedGroups: [sre]}
