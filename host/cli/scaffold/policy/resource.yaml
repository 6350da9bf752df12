apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata:
  name: "PROJECT"
spec:
  source:
    module: "PROJECT"
  action: deny # or warn, or dryrun
  parameters: {}
