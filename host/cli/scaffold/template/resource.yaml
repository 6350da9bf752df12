apiVersion: witgate.dev/v1alpha1
kind: WasmTemplate
metadata:
  name: "PROJECT"
spec:
  source:
    module: "PROJECT"
  forEach:
    apiVersion: apps/v1
    kind: Deployment
  # Writes the objects, so it must exist and be allowed to.
  serviceAccountName: "PROJECT"
  parameters: {}
